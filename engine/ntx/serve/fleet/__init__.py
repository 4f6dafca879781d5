"""`ntx fleet`: replicas of one model on a Ray cluster, behind one endpoint."""
