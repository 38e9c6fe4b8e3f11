#include "worker/agent/evidence.h"

#include <set>

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "common/text.h"
#include "control/issued_op.h"

namespace muster::agent {
namespace {

// Whether one of the last few ops has followed another that it had never followed before.
bool IsOffCourse(const Page& page) {
  constexpr uint64_t kLatest = 6;
  const uint64_t end = page.num_notes.load();
  const uint64_t count = std::min<uint64_t>(end, page.notes.size());
  if (count < 3 * kLatest) return false;
  std::set<std::tuple<NameId, NameId, NameId, NameId, bool>> known;
  std::optional<OpNote> before;
  for (uint64_t back = count; back > 0; --back) {
    const std::optional<OpNote> note = page.notes[(end - back) % page.notes.size()].Read();
    if (!note || note->sequence == 0) continue;
    if (before) {
      const bool is_new =
          known
              .emplace(before->identity.op, before->identity.group, note->identity.op,
                       note->identity.group, note->step == before->step)
              .second;
      if (is_new && back <= kLatest) return true;
    }
    before = note;
  }
  return false;
}

}  // namespace

v1::Lanes ReadLanes(const Page& page, std::span<const std::string> names) {
  v1::Lanes lanes;
  lanes.set_is_off_course(IsOffCourse(page));
  const auto step = static_cast<uint64_t>(page.step.load());
  const uint64_t last_note = page.num_notes.load() - 1;
  for (const Lane& lane :
       std::span(page.lanes).first(std::min<size_t>(page.num_lanes, kMaxLanes))) {
    const LaneIdentity identity = lane.identity;
    v1::Lane& proto = *lanes.add_lanes();
    proto.set_key(identity.key);
    proto.set_size(identity.size);
    proto.set_is_pair(identity.is_pair != 0);
    if (identity.is_pair != 0 && identity.peer >= 0) proto.set_peer(identity.peer);
    proto.set_sequence(lane.sequence.load());
    for (uint64_t i = 0; i < std::min<uint64_t>(proto.sequence(), lane.latest.size()); ++i) {
      const auto mark =
          std::bit_cast<LaneMark>(lane.latest[(proto.sequence() - i) % lane.latest.size()].load());
      if (i == 0 && mark.group < names.size()) proto.set_group(names[mark.group]);
      const auto since = [](uint64_t now, uint64_t then) {
        return static_cast<uint32_t>((now - then) & LaneMark::kMask);
      };
      proto.add_latest(
          IssuedOp{static_cast<Op>(mark.op), since(step, mark.step), since(last_note, mark.note)}
              .Pack());
    }
  }
  return lanes;
}

std::vector<v1::Stack> ParseStacks(std::string_view text) {
  std::vector<v1::Stack> stacks(1);
  for (absl::string_view line : absl::StrSplit(absl::string_view(text.data(), text.size()), '\n')) {
    if (line.empty() && !stacks.back().frames().empty()) stacks.emplace_back();
    if (!absl::ConsumePrefix(&line, "  File \"")) continue;
    stacks.back().add_frames(Printable(absl::StrReplaceAll(line, {{"\", line ", ":"}})));
  }
  if (stacks.back().frames().empty() && stacks.size() > 1) stacks.pop_back();
  if (stacks.back().frames().empty()) {
    stacks.back().add_frames(
        StrCat("(", Printable(text.substr(0, std::min<size_t>(text.find('\n'), 200))), ")"));
  }
  if (text.ends_with("\n...\n")) stacks.emplace_back().add_frames("(cut off after 100 threads)");
  stacks.back().set_is_main_thread(true);
  return stacks;
}

}  // namespace muster::agent
