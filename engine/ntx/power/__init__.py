"""What passes use and what they heat: sensors, energy, cost, and pacing."""
