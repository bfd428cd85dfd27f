// Moves threads between processors without pinning them. Outside Linux these do nothing.
#pragma once

#include <pthread.h>

#include <functional>
#include <span>

namespace headrace {

constexpr int kMaxCpus = 1024;  // no thread is moved to a later one

// -1 if it is not known.
int current_cpu();

// Moves a thread to those of `cpus` that its mask allows, if there are any, calls work(), and restores the mask.
void visit_cpus(pthread_t thread, std::span<const int> cpus, const std::function<void()>& work = [] {});

}  // namespace headrace
