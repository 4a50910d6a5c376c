// Continues some prompts together with a saved language model, with no Python or PyTorch.
//
//     generate_tokens FILE NEW_TOKENS "504 3575 282 4649 314" "6403 1980 253 655"
//
// Each prompt is its token ids, and so is each line that this prints. `LanguageModel.save` writes
// the file, and its `tokenizer` turns text into ids and back.

#include <opsmith/error.h>
#include <opsmith/language_model.h>

#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

namespace {

std::vector<int64_t> numbers_in(const std::string& text) {
  std::istringstream stream(text);
  std::vector<int64_t> numbers(std::istream_iterator<int64_t>(stream), {});
  if (!stream.eof() || numbers.empty())
    throw opsmith::Error("'" + text + "' is not a list of integers, such as \"1 2 3\"");
  return numbers;
}

}  // namespace

int main(int count, char** arguments) try {
  using namespace opsmith;
  if (count < 4) throw Error("usage: generate_tokens FILE NEW_TOKENS PROMPT ...");
  const OpenMpContext context;
  const LanguageModel model = LanguageModel::load(context, arguments[1]);

  // A server would keep its generator, and add requests between any two steps.
  TokenGenerator generator(model);
  const int64_t new_tokens = numbers_in(arguments[2])[0];
  for (int i = 3; i < count; ++i)
    generator.add(context, {.prompt = numbers_in(arguments[i]), .max_new_tokens = new_tokens});

  std::vector<std::string> lines(count - 3);
  while (!generator.idle()) {
    for (const GeneratedToken& token : generator.step(context)) {
      if (token.finish == Finish::not_finite) throw Error("the model's logits are not finite");
      lines[token.request] +=
          std::to_string(token.id) + (token.finish == Finish::not_yet ? " " : "");
    }
  }
  for (const std::string& line : lines) std::cout << line << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
