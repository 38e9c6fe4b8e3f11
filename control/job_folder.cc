#include "control/job_folder.h"

#include <fcntl.h>

#include <nlohmann/json.hpp>

#include "common/text.h"
#include "control/convert.h"
#include "control/credentials.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

fs::path ChoosePath(const std::string& given) {
  fs::path path = given.empty() ? Variable("MUSTER_JOB") : given;
  if (path.empty()) path = fs::path(".muster") / Variable("SLURM_JOB_ID");
  std::error_code ignored;
  path = fs::absolute(path, ignored).lexically_normal();
  return path.has_filename() ? path : path.parent_path();
}

}  // namespace

absl::StatusOr<ConnectInfo> ConnectInfo::Parse(std::string_view json, std::string_view source) {
  try {
    const auto fields = nlohmann::json::parse(json);
    const auto text = [&](const char* key) { return fields.at(key).get<std::string>(); };
    const bool has_certificate = fields.contains("certificate") && !fields["certificate"].is_null();
    ConnectInfo info = {std::string(Trim(text("address"))), std::string(Trim(text("token"))),
                        has_certificate ? text("certificate") : "",
                        fields.value("server_name", "")};
    if (std::ranges::all_of(info.token, [](char c) { return c >= ' ' && c <= '~'; })) return info;
    return absl::DataLossError(StrCat("the token in ", source, " is not plain ASCII"));
  } catch (const nlohmann::json::parse_error& error) {
    // Its own message quotes the text, which may hold the token.
    return absl::DataLossError(StrCat(source, " is not valid JSON, near byte ", error.byte));
  } catch (const nlohmann::json::exception& error) {
    return absl::DataLossError(
        StrCat(source, " must hold the strings address, token and certificate: ", error.what()));
  }
}

absl::StatusOr<ConnectInfo> ConnectInfo::Read(const fs::path& file) {
  MUSTER_ASSIGN_OR_RETURN(const std::string json, ReadSmallFile(file));
  return Parse(json, file.string());
}

std::string ConnectInfo::ToJson() const {
  nlohmann::ordered_json fields = {
      {"address", address}, {"token", token}, {"certificate", certificate}};
  if (!server_name.empty()) fields["server_name"] = server_name;
  return fields.dump(2) + "\n";
}

JobFolder::JobFolder(const std::string& path)
    : path_(ChoosePath(path)), credentials_(Variable(kCredentialsVariable)) {}

bool JobFolder::has_database() const {
  std::error_code ignored;
  return fs::exists(database_file(), ignored);
}

absl::StatusOr<ConnectInfo> JobFolder::ReadConnectInfo(Role role) const {
  const fs::path& folder = credentials_.empty() ? path_ : credentials_;
  // A daemon writes the operator's file last, and an operator must not settle for an earlier one.
  if (credentials_.empty() && access(connect_file().c_str(), F_OK) != 0 && IsLocked()) {
    return ConnectInfo::Read(connect_file());
  }
  for (const Role tried : {Role::kOperator, role, Role::kAgent}) {
    const fs::path file = folder / FileNameOf(tried);
    if (access(file.c_str(), R_OK) == 0) return ConnectInfo::Read(file);
  }
  if (credentials_.empty()) return ConnectInfo::Read(connect_file());
  return absl::FailedPreconditionError(
      StrCat(folder.string(), " has neither a connect.json nor a readable ", FileNameOf(role)));
}

fs::path JobFolder::agent_log(std::string host) const {
  std::ranges::replace(host, '/', '_');
  return path_ / StrCat("agent-", host, ".log");
}

absl::Status JobFolder::Make() const {
  if (std::error_code error; !fs::create_directories(path_, error) && error) {
    return absl::InvalidArgumentError(
        StrCat("cannot make the job folder ", path_.string(), ": ", error.message()));
  }
  return absl::OkStatus();
}

absl::StatusOr<UniqueFd> JobFolder::Lock() const {
  MUSTER_RETURN_IF_ERROR(Make());
  absl::StatusOr<UniqueFd> lock = LockFile(lock_file());
  if (!absl::IsAlreadyExists(lock.status())) return lock;
  return absl::AlreadyExistsError(StrCat("another musterd is running on ", path_.string(),
                                         "; end it with `muster stop`, or pass another --job"));
}

bool JobFolder::IsLocked() const {
  const UniqueFd file(open(lock_file().c_str(), O_RDONLY | O_CLOEXEC));
  struct flock range = {.l_type = F_RDLCK};
  return fcntl(file.get(), F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

absl::StatusOr<fs::path> JobFolder::SetRecordAside() const {
  std::error_code error;
  fs::path target;
  for (int number = 1; target.empty() || fs::exists(target, error); ++number) {
    target = path_ / "previous" / std::to_string(number);
  }
  fs::create_directories(target, error);
  if (!error) fs::rename(database_file(), target / database_file().filename(), error);
  if (!error) return target;
  return absl::InternalError(
      StrCat("cannot move the old record to ", target.string(), ": ", error.message()));
}

absl::StatusOr<UniqueFd> LockFile(const fs::path& path) {
  UniqueFd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!file.valid()) return ErrnoError(StrCat("cannot open ", path.string()));
  struct flock range = {.l_type = F_WRLCK};
  if (fcntl(file.get(), F_OFD_SETLK, &range) == 0) return file;
  if (errno == EAGAIN || errno == EACCES) return absl::AlreadyExistsError(path.string());
  return ErrnoError(StrCat("cannot lock ", path.string()));
}

UniqueFd OpenLog(const fs::path& path) {
  return UniqueFd(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
}

absl::StatusOr<std::string> ReadSmallFile(const fs::path& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid() && errno == ENOENT) {
    return absl::NotFoundError(StrCat(path.string(), " does not exist"));
  }
  std::string content(size_t{64} * 1024, '\0');
  const ssize_t size = file.valid() ? read(file.get(), content.data(), content.size()) : -1;
  if (size < 0) return ErrnoError(StrCat("cannot read ", path.string()));
  content.resize(size);
  return content;
}

absl::Status WritePrivateFile(const fs::path& path, std::string_view content) {
  std::string draft = path.string() + ".XXXXXX";
  const UniqueFd file(mkostemp(draft.data(), O_CLOEXEC));
  if (file.valid() && write(file.get(), content.data(), content.size()) == std::ssize(content) &&
      fsync(file.get()) == 0 && rename(draft.c_str(), path.c_str()) == 0) {
    return absl::OkStatus();
  }
  absl::Status error = ErrnoError(StrCat("cannot write ", path.string()));
  if (file.valid()) unlink(draft.c_str());
  return error;
}

}  // namespace muster
