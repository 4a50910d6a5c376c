#include <gtest/gtest.h>
#include <unistd.h>

#include <thread>

#include "../runtime/thread_context.h"
#include "toy_model.h"

namespace opsmith::test {
namespace {

TEST(LanguageThreads, WorkersShareTheKeysOfSingleTokens) {
  const SerialContext serial;
  const LanguageModel model(serial,
                            ToyModel({.heads = 16, .key_width = 64, .quantized = true}).graph());
  const GenerationRequest request{.prompt = toy_tokens(520, 1),
                                  .max_new_tokens = 6,
                                  .sampling = {.temperature = 1},
                                  .samples = 20};
  TokenGenerator alone(model), shared(model);
  EXPECT_EQ(answers_of(ThreadContext(4, Arrival::together), shared, request),
            answers_of(serial, alone, request));
}

TEST(LanguageThreads, RanksThatShareUnevenHeadsGiveTheWholeModelsLogits) {
  const ToyModel toy({.heads = 6, .key_heads = 3});
  const std::vector<int64_t> ids = toy_tokens(50, 1);
  // With seven ranks, some would have no head, so they all compute the attention.
  for (const int size : {2, 4, 7}) {
    const std::string name = "toy " + std::to_string(getpid()) + " " + std::to_string(size);
    std::vector<std::vector<float>> logits(size);
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (int rank = 0; rank < size; ++rank) {
      threads.emplace_back([&, rank] {
        const SerialContext context;
        const LanguageModel model(context, toy.graph(),
                                  ranks_of(std::make_shared<Communicator>(name, rank, size)));
        EXPECT_EQ(std::ranges::count(model.program().graph().nodes(), true, &Node::summed),
                  size == 7 ? 0 : 4);
        logits[rank] = logits_of(context, model, ids);
      });
    }
    threads.clear();
    EXPECT_LT(distance(logits[0], toy.logits(ids)), 1e-5);
    EXPECT_EQ(std::ranges::count(logits, logits[0]), size);
  }
}

}  // namespace
}  // namespace opsmith::test
