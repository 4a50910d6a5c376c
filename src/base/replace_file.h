#pragma once

#include "base/file.h"
#include "opsmith/function_ref.h"

namespace opsmith {

/// Makes a new file the one that `path` leads to, durably and all at once, with the old one's
/// owner and permissions. A failure changes nothing, and a kill leaves no copy behind.
///
/// `write(draft, old)` fills the new file. `old` is the one that it will replace, or null.
/// Replacements of one file take turns, across threads and processes: if another gets in first,
/// `write` is called again on a new draft. `adopt` may take the new file, before the next turn
/// begins.
void replace_file(const Path& path, FunctionRef<void(const File&, const File*)> write,
                  FunctionRef<void(File&)> adopt);

/// The same in steps, for contents that owe nothing to the old file. Of two that are written at
/// once, the later to be published stays. One that is never published leaves nothing behind.
class NewFile {
 public:
  explicit NewFile(const Path& path);
  ~NewFile();

  const File& file() const;
  void publish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace opsmith
