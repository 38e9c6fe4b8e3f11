// The worker that `muster selftest` runs. Every rank ends with the whole report, and rank 0 prints.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <map>

#include <muster/session.h>

#include "common/must.h"
#include "common/ops.h"
#include "common/text.h"
#include "common/variables.h"
#include "worker/programs/selftest/checks.h"
#include "worker/programs/selftest/report.h"

namespace muster::selftest {
namespace {

class Selftest final : Workbench {
 public:
  Selftest(Session& session, const Group& world, Engine engine)
      : Workbench(world), session_(session), world_(world), engine_(engine) {
    report_ = {world.size(), world.device() == DeviceKind::kCuda ? "cuda" : "cpu",
               engine == Engine::kNcclEp ? "nccl_ep" : "muster"};
  }

  Report Run() {
    const Group ep = Must(session_.GetGroup("ep"));
    for (const auto& [name, variant] : {std::pair("dispatch, combine", Variant::kEager),
                                        {"dispatch, combine: static", Variant::kStatic},
                                        {"dispatch, combine: FP8", Variant::kFp8},
                                        {"dispatch, combine: overlap", Variant::kOverlap}}) {
      CheckExperts(*this, ep, engine_, variant);
      Conclude(name, ep);
    }
    if (engine_ == Engine::kMuster) {
      CheckBalancing(*this, ep);
      Conclude("balancing", ep);
    }
    const Group dp_cp = Must(session_.GetGroup("dp-cp"));
    CheckLoss(*this, dp_cp);
    Conclude("loss", dp_cp);
    AddPaths(ep, engine_ == Engine::kMuster ? ep.transport() : Transport::kNetwork);
    AddPaths(dp_cp, std::ranges::max(dp_cp.hosts()) == 0 ? dp_cp.transport() : Transport::kNetwork);

    const Floats sharers = Share(Variable(kSharedGpusVariable).empty() ? 0 : 1);
    report_.shares_gpus = std::ranges::count(sharers, 1.0F) > 0;
    for (const char* name : {"tp", "cp", "dp", "pp", "ep"}) {
      const Group group = Must(session_.GetGroup(name));
      if (group.size() == 1) continue;
      CheckAllReduce(*this, group);
      Conclude("all_reduce", group);
      if (!report_.shares_gpus) AddBandwidth(Op::kAllReduce, group, TimeAllReduce(*this, group));
    }
    if (ep.size() > 1 && !report_.shares_gpus) {
      const ExpertTimings timings = TimeExperts(*this, ep, engine_);
      AddBandwidth(Op::kEpDispatch, ep, timings.dispatch);
      AddBandwidth(Op::kEpCombine, ep, timings.combine);
    }
    return report_;
  }

  // Returns every rank's number.
  Floats Share(float own) {
    Floats all(world_.size());
    all[world_.rank()] = own;
    const Tensor values = Upload(all, DType::kFloat32);
    Must(world_.AllReduce(values.data<float>(), values.size(), call));
    return Read(values);
  }

 private:
  // With a step behind it, a wait that hangs gets the deadline.
  void Finish() const override {
    Must(session_.Step(call.stream));
    Workbench::Finish();
    Must(session_.Health());
  }

  void Complain(const std::string& finding) override {
    std::cerr << StrCat("muster selftest, rank ", world_.rank(), ": ", finding, "\n");
    has_complained_ = true;
  }

  void Conclude(const std::string& name, const Group& group) {
    const Floats failed = Share(has_complained_ ? 1 : 0);
    CheckResult& result = report_.checks.emplace_back(CheckResult{name, group.name()});
    for (int rank = 0; rank < world_.size(); ++rank) {
      // A rank's own verdict does not rely on the network that is under test.
      if (failed[rank] != 0 || (rank == world_.rank() && has_complained_)) {
        result.failed_ranks.push_back(rank);
      }
    }
    has_complained_ = false;
  }

  void AddPaths(const Group& group, Transport taken) {
    if (group.size() == 1) return;
    const Floats leaders = Share(static_cast<float>(group.ranks()[0]));
    const Floats num_hosts = Share(static_cast<float>(std::ranges::max(group.hosts()) + 1));
    const Floats is_mapped = Share(taken == Transport::kPeer ? 1 : 0);
    std::map<float, Path> by_leader;
    for (int rank = 0; rank < world_.size(); ++rank) {
      Path& path = by_leader.try_emplace(leaders[rank], Path{group.name()}).first->second;
      path.ranks.push_back(rank);
      path.num_hosts = static_cast<int>(num_hosts[rank]);
      if (is_mapped[rank] != 0) path.mapped_ranks.push_back(rank);
    }
    for (const auto& [leader, path] : by_leader) report_.paths.push_back(path);
  }

  void AddBandwidth(Op op, const Group& group, const Timing& own) {
    const Floats leaders = Share(static_cast<float>(group.ranks()[0]));
    const Floats bytes = Share(own.bytes);
    const Floats seconds = Share(own.seconds);
    std::map<float, Bandwidth> by_leader;
    for (int rank = 0; rank < world_.size(); ++rank) {
      Bandwidth& row =
          by_leader.try_emplace(leaders[rank], Bandwidth{group.name(), std::string(NameOf(op))})
              .first->second;
      row.ranks.push_back(rank);
      row.bytes += static_cast<double>(bytes[rank]) / group.size();
      row.seconds = std::max<double>(row.seconds, seconds[rank]);
    }
    for (const auto& [leader, row] : by_leader) report_.bandwidths.push_back(row);
  }

  Session& session_;
  Group world_;
  Engine engine_;
  Report report_;
  bool has_complained_ = false;
};

// NCCL prints its version and its log on standard output, where the report has to be alone.
// Returns a descriptor for the report, and sends all else to standard error.
int ReserveOutput() {
  const int reserved = dup(STDOUT_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  setlinebuf(stdout);
  return reserved;
}

int Main(std::span<char*> arguments) {
  const auto has = [&](std::string_view flag) {
    return std::ranges::find(arguments, flag) != arguments.end();
  };
  setenv("MUSTER_OP_TIMEOUT", "120", /*overwrite=*/0);
  const int output = ReserveOutput();
  Session session = Must(Session::Init());
  Selftest selftest(session, Must(session.GetGroup("world")),
                    has("--nccl-ep") ? Engine::kNcclEp : Engine::kMuster);
  const Report report = selftest.Run();
  if (session.rank() == 0) {
    dprintf(output, "%s", (has("--json") ? report.ToJson() : report.ToText()).c_str());
  }
  selftest.Share(0);  // A rank that fails ends the job, so none may leave before that is printed.
  return report.passed() ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace muster::selftest

int main(int argc, char** argv) {
  try {
    return muster::selftest::Main({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    const char* rank = std::getenv("RANK");
    std::cerr << muster::StrCat("muster selftest, rank ", rank != nullptr ? rank : "unknown", ": ",
                                error.what(), "\n");
    return EXIT_FAILURE;
  }
}
