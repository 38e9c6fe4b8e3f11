// Times all that the host does for a balanced dispatch between its wait and its upload.
// Usage: planner_bench RANKS RANKS_PER_HOST SPARES cpu|gpu, with a layer's rows for each expert on
// each line of stdin. For each it prints the imbalance before and after, the loans, and two times
// in us.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <iterator>
#include <numeric>
#include <sstream>

#include "kernels/dispatch/split.h"
#include "worker/lib/ep/lending_terms.h"

namespace muster {
namespace {

using kernels::CountTable;

template <typename Work>
double MedianMicroseconds(Work work) {
  std::vector<double> times(101);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    work();
    time =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

double Imbalance(const std::vector<int64_t>& rows) {
  return static_cast<double>(std::ranges::max(rows) * std::ssize(rows)) /
         static_cast<double>(std::reduce(rows.begin(), rows.end()));
}

void Measure(const std::vector<int64_t>& rows, const internal::HostMap& hosts, int32_t spares,
             const internal::LendingCosts& costs) {
  const auto num_ranks = static_cast<int32_t>(hosts.host_of().size());
  const kernels::Placement placement = {static_cast<int32_t>(rows.size()), num_ranks, 0, 1,
                                        hosts.view()};
  const size_t stride = CountTable::BytesPerRank(WithSpares(placement, spares));
  std::vector<int64_t> memory(2 * stride / sizeof(int64_t) * num_ranks);
  const CountTable counts = {memory.data(), stride};
  const CountTable by_block = {&memory[memory.size() / 2], stride};
  for (int32_t source = 0; source < num_ranks; ++source) {  // Each sends an equal share.
    std::ranges::transform(rows, counts.bins(source), [&](int64_t total) {
      return static_cast<int32_t>((total + source) / num_ranks);
    });
  }
  const auto [cost, for_each_own] = costs;
  const LendingTerms terms = {hosts.host_of(),
                              spares,
                              1,
                              cost.inside_host,
                              cost.between_hosts,
                              for_each_own * placement.experts_per_rank()};
  std::vector<Loan> loans;
  const double plan_us = MedianMicroseconds([&] { loans = PlanLoans(rows, terms); });
  std::vector<int32_t> first_share(rows.size() + 1);
  std::vector<kernels::Share> shares(loans.size());
  const double split_us = MedianMicroseconds([&] {
    kernels::SplitRows(
        {placement, spares, counts, loans, by_block, first_share.data(), shares.data()});
  });
  std::cout << Imbalance(RowsPerRank(rows, num_ranks)) << ' '
            << Imbalance(RowsPerRank(rows, num_ranks, loans)) << ' ' << loans.size() << ' '
            << plan_us << ' ' << split_us << '\n';
}

}  // namespace
}  // namespace muster

int main(int argc, char** argv) {
  if (argc != 5) {
    std::cerr << "usage: planner_bench RANKS RANKS_PER_HOST SPARES cpu|gpu < loads\n";
    return 2;
  }
  std::vector<uint64_t> hosts(std::stoi(argv[1]));
  for (size_t rank = 0; rank < hosts.size(); ++rank) hosts[rank] = rank / std::stoi(argv[2]);
  const bool is_gpu = std::string_view(argv[4]) == "gpu";
  const auto costs = is_gpu ? muster::internal::kCostsOnGpu : muster::internal::kCostsOnCpu;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    muster::Measure({std::istream_iterator<int64_t>(words), {}}, muster::internal::HostMap(hosts),
                    std::stoi(argv[3]), costs);
  }
}
