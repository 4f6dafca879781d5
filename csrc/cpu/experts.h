// Experts on the CPU, many to each loop of the thread pool.
#pragma once

#include "cpu/multiplier.h"

namespace ntx::cpu {

Input expanding_input(const ExpertWork& work);
Input contracting_input(const ExpertWork& work);

void expand(Multiplier& multiplier, const ExpertWork& work, std::span<const ExpertJob> jobs);
void contract(Multiplier& multiplier, const ExpertWork& work, std::span<const ExpertJob> jobs);

}  // namespace ntx::cpu
