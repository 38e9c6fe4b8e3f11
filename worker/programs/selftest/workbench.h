#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <muster/group.h>

#include "worker/programs/selftest/problem.h"

namespace muster::selftest {

inline constexpr DType kFloat = DType::kFloat32;

// What a check needs of one rank's device: a stream, and copies to and from the host. An error is
// thrown.
class Workbench {
 public:
  // The calling thread's current device must be the group's.
  explicit Workbench(Group group);
  Workbench(const Workbench&) = delete;
  virtual ~Workbench();

  // `values` converted to `dtype`, starting `offset` elements into an aligned buffer.
  Tensor Upload(const Floats& values, DType dtype, int64_t cols = 1, int offset = 0) const;
  void Overwrite(const Tensor& tensor, const Floats& values) const;
  Tensor Zeros(DType dtype, int64_t rows, int64_t cols = 1) const;

  // These wait for the device.
  virtual void Finish() const;
  virtual Floats Read(const TensorView& tensor) const;
  float ReadOne(const TensorView& tensor) const { return Read(tensor).at(0); }

  // Hears of a wrong result. The check goes on, since the other ranks do.
  virtual void Complain(const std::string& finding) = 0;
  // Complains unless `got` has this type, this width and these values.
  void Expect(std::string_view name, const Tensor& got, DType dtype, int64_t cols,
              const Floats& wanted, float tolerance = 0);

  // The stream, and an allocator whose memory starts out as NaNs, or as `garbage` in each byte.
  CallOptions call;
  std::optional<uint8_t> garbage;

 private:
  void Copy(void* to, const void* from, size_t bytes) const;

  Group group_;
  std::unique_ptr<Allocator> allocator_;
};

}  // namespace muster::selftest
