#include "trace/write_journal.h"

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

TEST(WriteJournal, UndoesWritesToEarlierTensorsAndIgnoresTemporaries) {
  const at::Tensor matrix = torch::arange(12.).view({3, 4});
  at::Tensor out = torch::zeros({4});
  nn::BatchNorm1d norm(4);
  const auto state = [&] { return digest({matrix, out}) + digest(*norm); };
  const std::string before = state();
  detail::WriteJournal journal;
  {
    const detail::OperatorListener::Scope scope(&journal);
    matrix.select(1, 2).data().zero_();
    matrix.add_(1);
    torch::sum_out(out, matrix, 0);
    norm->forward(matrix).relu_().sum().backward();
  }
  // The column, the matrix, `out`, and the layer's three buffers.
  EXPECT_EQ(journal.writes().size(), 6);
  const std::string after = state();
  EXPECT_NE(after, before);
  const detail::WriteJournal present = journal.present();
  journal.undo();
  EXPECT_EQ(state(), before);
  present.undo();
  EXPECT_EQ(state(), after);
}

}  // namespace
}  // namespace detddp::test
