// muster._core: libmuster for the package's own use. muster/_core.pyi has its interface.
#include <muster/group.h>
#include <muster/interrupt.h>

#include "python/binding/calls.h"

NB_MODULE(_core, module) {
  namespace python = muster::python;
  nanobind::set_leak_warnings(false);  // PyTorch keeps graphs alive past the interpreter's end.
  muster::SetInterruptCheck(python::HeldException::RunSignalHandlers);
  muster::SetNcclDefaults();  // Before PyTorch's first collective.
  python::BindTensors(module);
  python::BindGroups(module);
  python::BindExperts(module);
  python::BindLoss(module);
}
