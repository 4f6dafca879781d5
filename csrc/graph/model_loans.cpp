// When weights lend their VRAM, and how they leave and come back.
#include "graph/model.h"

namespace ntx {

// A loan is returned once doing without its weights has cost as much as returning it and making it again
// would, so that short and long passes can take turns.
int Model::loans_for(Borrower borrower, int needed) {
  const int passes_per_reading =
      mixture_ ? layout_.network.routed[0].experts / layout_.network.routed[0].active : 1;
  return habits_[borrower].loans_for(needed, loans_out(borrower), 2 * passes_per_reading);
}

int Model::note_use(const Pass& pass, bool is_whole) {
  const auto settle = [&](Borrower borrower, int needed) {
    return is_whole ? loans_for(borrower, needed) : greater(loans_out(borrower), needed);
  };
  // What a prompt's frames took goes back with what its activations did.
  const bool follows_prompt = pass.size() <= sizes_.own.rows && activations_.rows() > sizes_.own.rows;
  const int for_window = state_.note_window(pass);
  window_loans_ = follows_prompt ? for_window : settle(kWindow, for_window);
  return settle(kContext, state_.note_pages(pass));
}

void Model::read_dropped_matrices(Borrower borrower, int first_loan) {
  const Loans& loans = loans_[borrower];
  std::vector<Streamer::Delivery> deliveries;
  for (int loan = first_loan; loan < loans.lent(); ++loan) {
    const int index = layout_.loans[borrower][loan].matrix;
    if (index == kAbsent) continue;
    const MatrixLayout& matrix = layout_.matrices[index];
    deliveries.push_back({matrix.range(0, matrix.rows_a), loans.on_device(loans.boundary(loan))});
  }
  if (!deliveries.empty()) streamer_->deliver(deliveries, executor_->queue());
}

void Model::lend(Borrower borrower, int loans) {
  if (loans == loans_[borrower].lent()) return;
  if (streamer_) streamer_->stop();
  if (layout_.drops(borrower)) {
    if (borrower == kContext) state_.pages().vacate(*executor_, loans);
    // First, so that after a failed read they are still lent.
    read_dropped_matrices(borrower, loans);
  }
  if (mixture_) mixture_->lend(borrower, loans);
  trace_.time("link", "loan", 0, &executor_->queue(), [&] {
    if (borrower == kContext) return state_.pages().lend(*executor_, loans);
    borrower == kWindow ? state_.window().lend(*executor_, loans) : loans_[borrower].lend(*executor_, loans);
  });
  executor_->queue().synchronize();
}

}  // namespace ntx
