#include "server/storage/database.h"

#include <fcntl.h>

#include <sqlite3.h>

#include <muster/status.h>

#include "common/unique_fd.h"

namespace muster::server {
namespace {

constexpr int kApplicationId = 0x4D555354;  // "MUST"
constexpr int kBusyTimeoutMs = 10'000;

std::string Column(sqlite3_stmt* row, int index) {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(row, index));
  return {bytes, bytes + sqlite3_column_bytes(row, index)};
}

}  // namespace

void Database::Close::operator()(sqlite3* connection) const { sqlite3_close(connection); }
void Database::Close::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

absl::StatusOr<Database> Database::Open(const std::filesystem::path& path, Access access) {
  if (access == Access::kWrite) {
    // SQLite would let others read it, and it holds the workers' addresses.
    const UniqueFd created(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  }
  // A reader asks to write too, so that it can roll back what a killed daemon left half done.
  // SQLite settles for reading where writing is not allowed.
  sqlite3* connection = nullptr;
  const int opened = sqlite3_open_v2(path.c_str(), &connection, SQLITE_OPEN_READWRITE, nullptr);
  Database database(path, connection);
  if (opened != SQLITE_OK) return database.LastError();
  sqlite3_busy_timeout(connection, kBusyTimeoutMs);
  MUSTER_RETURN_IF_ERROR(database.CheckSchema(access));
  return database;
}

absl::Status Database::CheckSchema(Access access) {
  MUSTER_ASSIGN_OR_RETURN(const int num_tables, QueryNumber("SELECT count(*) FROM sqlite_master"));
  has_schema_ = num_tables > 0 || access == Access::kWrite;
  if (num_tables == 0) {
    if (access == Access::kRead) return absl::OkStatus();
    return Execute(StrCat("BEGIN; PRAGMA application_id = ", kApplicationId,
                          "; PRAGMA user_version = ", kSchemaVersion,
                          "; CREATE TABLE records (kind TEXT NOT NULL, key TEXT NOT NULL,"
                          " value BLOB NOT NULL, PRIMARY KEY (kind, key)); COMMIT"));
  }
  MUSTER_ASSIGN_OR_RETURN(const int application, QueryNumber("PRAGMA application_id"));
  MUSTER_ASSIGN_OR_RETURN(const int version, QueryNumber("PRAGMA user_version"));
  if (application != kApplicationId) {
    return absl::FailedPreconditionError(StrCat(path_.string(), " is not Muster's database"));
  }
  if (version != kSchemaVersion) {
    return absl::FailedPreconditionError(StrCat(path_.string(), " has schema version ", version,
                                                ", and this musterd knows only ", kSchemaVersion,
                                                "; use a newer release"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Records> Database::Load() {
  Records records;
  if (!has_schema_) return records;
  MUSTER_ASSIGN_OR_RETURN(const Statement rows, Prepare("SELECT kind, key, value FROM records"));
  int result = SQLITE_OK;
  while ((result = sqlite3_step(rows.get())) == SQLITE_ROW) {
    records[Column(rows.get(), 0)][Column(rows.get(), 1)] = Column(rows.get(), 2);
  }
  if (result != SQLITE_DONE) return LastError();
  return records;
}

absl::Status Database::Commit(const Changes& changes) {
  if (changes.list.empty()) return absl::OkStatus();
  MUSTER_RETURN_IF_ERROR(Execute("BEGIN IMMEDIATE"));
  absl::Status status = Apply(changes);
  if (status.ok()) status = Execute("COMMIT");
  if (!status.ok()) Execute("ROLLBACK").IgnoreError();
  return status;
}

absl::Status Database::Apply(const Changes& changes) {
  MUSTER_ASSIGN_OR_RETURN(const Statement put, Prepare("REPLACE INTO records VALUES (?, ?, ?)"));
  MUSTER_ASSIGN_OR_RETURN(const Statement erase,
                          Prepare("DELETE FROM records WHERE kind = ? AND key = ?"));
  MUSTER_ASSIGN_OR_RETURN(const Statement erase_all, Prepare("DELETE FROM records WHERE kind = ?"));
  for (const auto& [kind, key, value] : changes.list) {
    sqlite3_stmt* statement = (value ? put : key ? erase : erase_all).get();
    sqlite3_bind_text64(statement, 1, kind.data(), kind.size(), SQLITE_STATIC, SQLITE_UTF8);
    if (key) {
      sqlite3_bind_text64(statement, 2, key->data(), key->size(), SQLITE_STATIC, SQLITE_UTF8);
    }
    if (value) sqlite3_bind_blob64(statement, 3, value->data(), value->size(), SQLITE_STATIC);
    if (sqlite3_step(statement) != SQLITE_DONE) return LastError();
    sqlite3_reset(statement);
  }
  return absl::OkStatus();
}

absl::Status Database::LastError() const {
  return absl::InternalError(StrCat(path_.string(), ": ", sqlite3_errmsg(connection_.get())));
}

absl::Status Database::Execute(const std::string& sql) {
  const int result = sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr);
  return result == SQLITE_OK ? absl::OkStatus() : LastError();
}

absl::StatusOr<Database::Statement> Database::Prepare(const char* sql) {
  sqlite3_stmt* statement = nullptr;
  if (sqlite3_prepare_v2(connection_.get(), sql, -1, &statement, nullptr) != SQLITE_OK) {
    return LastError();
  }
  return Statement(statement);
}

absl::StatusOr<int> Database::QueryNumber(const char* sql) {
  MUSTER_ASSIGN_OR_RETURN(const Statement query, Prepare(sql));
  if (sqlite3_step(query.get()) != SQLITE_ROW) return LastError();
  return sqlite3_column_int(query.get(), 0);
}

}  // namespace muster::server
