// Turns what goes wrong with a file into a FileError.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILES_ERRORS_H
#define HUSK_LIB_RUNTIME_FILES_ERRORS_H

#include "husk/Runtime/TensorFile.h"

#include <nlohmann/json.hpp>

namespace husk::runtime {

/// Inside `body`, a `FileError` says what the file is or does. This puts the
/// name of the file before that.
template <typename Body>
auto blameFile(const std::filesystem::path &path, Body body) {
  try {
    return body();
  } catch (const FileError &error) {
    // The message may quote damaged bytes, which would make it no text.
    using Json = nlohmann::json;
    std::string quoted =
        Json(path.string() + " " + error.what())
            .dump(-1, ' ', false, Json::error_handler_t::replace);
    throw FileError(Json::parse(quoted).get<std::string>());
  }
}

/// Inside `body`, a missing field or an impossible size means a damaged file.
template <typename Body>
auto expectWellFormed(Body body) {
  try {
    return body();
  } catch (const nlohmann::json::exception &error) {
    throw FileError(c10::str("is damaged: ", error.what()));
  } catch (const std::out_of_range &error) {
    throw FileError("is damaged: it refers to a part that it does not have");
  } catch (const c10::Error &error) {
    throw FileError(
        c10::str("can't be loaded: ", error.what_without_backtrace()));
  }
}

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILES_ERRORS_H
