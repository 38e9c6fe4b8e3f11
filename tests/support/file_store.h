#pragma once

#include <filesystem>
#include <optional>

#include <muster/group.h>

namespace muster::test {

// A store in a folder, so that threads and processes alike can meet through it.
class FileStore final : public Store {
 public:
  explicit FileStore(std::filesystem::path folder);

  Status Set(const std::string& key, const std::string& value) override;
  Result<std::string> Get(const std::string& key, std::chrono::milliseconds timeout) override;
  std::optional<std::string> Find(const std::string& key) const;

 private:
  std::filesystem::path FileOf(std::string key) const;

  std::filesystem::path folder_;
};

// A new folder, which goes with this.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  std::filesystem::path path() const { return path_; }

 private:
  std::string path_ = "/tmp/muster-test-XXXXXX";
};

}  // namespace muster::test
