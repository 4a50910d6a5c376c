#include <unistd.h>

#include <filesystem>
#include <map>

#include "language/toy_model.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Language);

TEST_P(Language, AttentionToTheCacheEqualsFloat64) {
  const ToyShape shapes[] = {
      {},
      {.heads = 5, .key_heads = 1, .key_width = 7, .value_width = 70, .window = 9},
      {.heads = 2,
       .key_heads = 2,
       .key_width = 33,
       .value_width = 3,
       .window = 270,
       .soft_cap = 1.5}};
  for (const ToyShape& shape : shapes) {
    const ToyModel toy(shape);
    const LanguageModel model(context_, toy.graph());
    // The last step is of a single token, whose keys are in three parts.
    const std::vector<int64_t> ids = toy_tokens(shape.window == 270 ? 513 : 300, 2);
    const std::vector<double> expected = toy.logits(ids);
    EXPECT_LT(distance(logits_of(context_, model, ids), expected), 1e-5);
    EXPECT_LT(distance(logits_of(context_, model, ids, DType::float16), expected), 3e-3);
    EXPECT_LT(distance(logits_of(context_, model, ids, DType::int8), expected), 5e-2);
  }
}

TEST_P(Language, GreedyTokensAreTheLikeliestAndDoNotDependOnThreadsOrChunks) {
  for (const DType cache : {DType::float16, DType::int8}) {
    const LanguageModel model(context_, ToyModel({.window = 40, .quantized = true}).graph());
    std::vector<int64_t> ids = toy_tokens(245, 3);
    TokenGenerator generator(model, {.cache_type = cache, .step_tokens = 61});
    const auto answer = answers_of(BackwardsContext(5, GetParam()), generator, {ids, 24})[0];
    ids.insert(ids.end(), answer.begin(), answer.end());
    const std::vector<float> logits = logits_of(context_, model, ids, cache);
    for (int64_t t = 244; t < 268; ++t) {
      const auto row = std::span(logits).subspan(t * ToyModel::vocabulary, ToyModel::vocabulary);
      ASSERT_EQ(std::ranges::max_element(row) - row.begin(), ids[t + 1]);
    }
  }
}

TEST(Generation, RequestsInACrowdedCacheGetWhatTheyWouldAlone) {
  const SerialContext context;
  const LanguageModel model(context, ToyModel({.quantized = true}).graph());
  const int64_t block_bytes =
      (int64_t{1} << 30) / (TokenGenerator(model).statistics().cache_tokens / 32);
  for (int seed = 0; seed < 6; ++seed) {
    Random random(seed);
    TokenGenerator crowded(model, {.cache_bytes = random.integer(4, 9) * block_bytes,
                                   .step_tokens = random.integer(1, 90)});
    std::vector<GenerationRequest> requests;
    std::map<int64_t, std::vector<std::vector<int64_t>>> answers;
    while (requests.size() < 16 || !crowded.idle()) {
      if (requests.size() < 16 && random.one_in(4)) {
        // Prompts of one seed begin alike.
        GenerationRequest request{toy_tokens(random.integer(1, 90), random.integer(0, 1)),
                                  random.integer(1, 35)};
        request.samples = random.integer(1, 3);
        request.beams = random.one_in(3) ? 3 : 1;
        request.sampling = {.temperature = request.beams == 1 ? 1.0F : 0.0F,
                            .seed = requests.size()};
        request.stop_tokens = {{random.integer(0, 99)}};
        answers[crowded.add(context, requests.emplace_back(request))].resize(request.samples);
      }
      if (const int64_t victim = random.integer(0, 400); answers.erase(victim) > 0)
        crowded.cancel(victim);
      for (const GeneratedToken& token : crowded.step(context))
        answers.at(token.request)[token.sample].push_back(token.id);
    }
    for (const auto& [number, given] : answers) {
      TokenGenerator alone(model);
      ASSERT_EQ(given, answers_of(context, alone, requests[number]))
          << "seed " << seed << ", request " << number;
    }
    EXPECT_GT(crowded.statistics().reused_tokens, 0);
    EXPECT_GT(crowded.statistics().preemptions, 0);
  }
}

TEST(Generation, PromptsThatComeTogetherComputeTheirSharedBlocksOnce) {
  const SerialContext context;
  const LanguageModel model(context, ToyModel({}).graph());
  TokenGenerator generator(model);
  for (const int64_t length : {100, 70, 64}) generator.add(context, {toy_tokens(length, 1), 1});
  EXPECT_EQ(generator.step(context).size(), 3);
  EXPECT_EQ(generator.statistics().reused_tokens, 64 + 32);
  EXPECT_EQ(generator.statistics().computed_tokens, 100 + 6 + 32);
}

TEST(Generation, AFileGivesTheSameBitsAndBadRequestsNameTheirCause) {
  const SerialContext context;
  const LanguageModel made(context, ToyModel({.quantized = true}).graph());
  const std::string path =
      std::filesystem::path(testing::TempDir()) / ("toy" + std::to_string(getpid()));
  made.save(context, path);
  const LanguageModel model = LanguageModel::load(context, path);
  std::filesystem::remove(path);
  const std::vector<int64_t> ids = toy_tokens(40, 1);
  EXPECT_EQ(logits_of(context, model, ids), logits_of(context, made, ids));

  TokenGenerator generator(model, {.cache_bytes = 20000});
  EXPECT_REFUSED(generator.add(context, {{}}), "the prompt has no tokens");
  EXPECT_REFUSED(generator.add(context, {{1, 100}, 1}),
                 "token 1 of the prompt is 100, but the vocabulary has 100");
  EXPECT_REFUSED(generator.add(context, {ids, 562}),
                 "do not fit the model's context of 600 tokens");
  EXPECT_REFUSED(generator.add(context, {ids, 26}), "can never fit the cache of 64 tokens");
  EXPECT_EQ(answers_of(context, generator, {ids, std::nullopt})[0].size(), 25);
  EXPECT_REFUSED(TokenGenerator(model, {.cache_bytes = 100}), "a block of 32 tokens takes 8192");
  Runner runner(model.program());
  const ConstView inputs[] = {ids, ids, ids, ids};
  EXPECT_REFUSED(runner.output_shapes(context, inputs), "open it with LanguageModel");
}

TEST(Generation, AGraphThatMixesTokensOutsideAttentionIsRefused) {
  const ToyModel toy({});
  Graph whole = toy.graph(), graph;
  for (const Symbol& symbol : whole.symbols()) graph.symbol(symbol);
  graph.properties = whole.properties;
  for (Node node : whole.nodes()) {
    if (node.op == Op::map && node.steps[0].function == Function::tanh)
      node = {.op = Op::scan, .inputs = node.inputs, .name = "recurrence"};
    graph.add(node);
  }
  graph.output(whole.outputs()[0].value);
  EXPECT_REFUSED(LanguageModel(SerialContext(), graph),
                 "scan 'recurrence' mixes tokens outside attention");
}

}  // namespace
}  // namespace opsmith::test
