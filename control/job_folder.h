// A job's folder: where its daemon keeps its state, and where everyone else finds the daemon.
#pragma once

#include <filesystem>
#include <string>

#include <absl/status/statusor.h>

#include "common/unique_fd.h"

namespace muster {

inline constexpr char kCredentialsVariable[] = "MUSTER_CREDENTIALS";

// An operator may do everything, an agent join the job, and a viewer only ask.
enum class Role { kOperator, kAgent, kViewer };

// connect.json, or another role's file: all that an agent or a client needs.
struct ConnectInfo {
  static absl::StatusOr<ConnectInfo> Parse(std::string_view json, std::string_view source);
  // NotFound if there is no such file.
  static absl::StatusOr<ConnectInfo> Read(const std::filesystem::path& file);
  std::string ToJson() const;
  bool operator==(const ConnectInfo&) const = default;

  std::string address;
  std::string token;
  std::string certificate;  // In PEM. Empty for a daemon on loopback, which uses no TLS.
  std::string server_name;  // Set for a certificate of the user's own, whose authority that is.
};

class JobFolder {
 public:
  // An empty path means MUSTER_JOB, or else ./.muster, or under Slurm ./.muster/$SLURM_JOB_ID.
  explicit JobFolder(const std::string& path);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path connect_file() const { return path_ / "connect.json"; }
  std::filesystem::path database_file() const { return path_ / "state.db"; }
  std::filesystem::path key_file() const { return path_ / "tls.key"; }
  std::filesystem::path certificate_file() const { return path_ / "tls.crt"; }
  // MUSTER_CREDENTIALS, which takes the place of this folder's connect.json. Empty if it is not
  // set.
  const std::filesystem::path& credentials() const { return credentials_; }
  // Under `muster exec`, which leaves the job's own output alone.
  std::filesystem::path daemon_log() const { return path_ / "musterd.log"; }
  std::filesystem::path agent_log(std::string host) const;
  bool has_database() const;

  // The operator's, or failing that, what there is for an agent or a viewer. NotFound if none is.
  absl::StatusOr<ConnectInfo> ReadConnectInfo(Role role = Role::kViewer) const;

  absl::Status Make() const;
  // Makes the folder if need be. The lock lasts until the descriptor is closed or the process dies.
  absl::StatusOr<UniqueFd> Lock() const;
  // Whether a daemon has the lock. Asking does not get in the way of one that is starting.
  bool IsLocked() const;

  // Moves the database to a new job folder under previous/, and returns that. Needs the lock.
  absl::StatusOr<std::filesystem::path> SetRecordAside() const;

 private:
  std::filesystem::path lock_file() const { return path_ / "lock"; }

  std::filesystem::path path_;
  std::filesystem::path credentials_;
};

// Takes a lock on a whole file, in a way that NFS honours. AlreadyExists if it is held.
absl::StatusOr<UniqueFd> LockFile(const std::filesystem::path& path);
// For appending. Invalid if it cannot be opened.
UniqueFd OpenLog(const std::filesystem::path& path);
// NotFound if there is no such file.
absl::StatusOr<std::string> ReadSmallFile(const std::filesystem::path& path);
// Replaces a file in one step, with mode 0600.
absl::Status WritePrivateFile(const std::filesystem::path& path, std::string_view content);

}  // namespace muster
