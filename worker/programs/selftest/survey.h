// Finds out what a balanced layer lends, from its results alone.
#pragma once

#include <optional>

#include "worker/programs/selftest/reference.h"
#include "worker/programs/selftest/workbench.h"

namespace muster::selftest {

// Dispatches the problem with each slot's number for its weight, and asks every rank what it got.
// If a row is lost or doubled, or a loan makes no sense, every rank complains and gets nothing.
// Collective.
std::optional<Loans> SurveyLoans(const Problem& problem, Workbench& bench, const Group& group);

}  // namespace muster::selftest
