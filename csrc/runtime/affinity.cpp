#include "runtime/affinity.h"

#include <sched.h>

namespace headrace {

#ifdef __linux__
static_assert(kMaxCpus <= CPU_SETSIZE);

int current_cpu() { return sched_getcpu(); }

void visit_cpus(pthread_t thread, std::span<const int> cpus, const std::function<void()>& work) {
  cpu_set_t allowed, narrowed, latest;
  CPU_ZERO(&narrowed);
  if (pthread_getaffinity_np(thread, sizeof allowed, &allowed) != 0) return work();
  for (const int cpu : cpus) {
    if (cpu >= 0 && cpu < kMaxCpus && CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &narrowed);
  }
  if (CPU_EQUAL(&narrowed, &allowed) || pthread_setaffinity_np(thread, sizeof narrowed, &narrowed) != 0) return work();
  work();
  // A mask that someone else has set meanwhile stands.
  if (pthread_getaffinity_np(thread, sizeof latest, &latest) != 0 || CPU_EQUAL(&latest, &narrowed))
    pthread_setaffinity_np(thread, sizeof allowed, &allowed);
}
#else
int current_cpu() { return -1; }
void visit_cpus(pthread_t, std::span<const int>, const std::function<void()>& work) { work(); }
#endif

}  // namespace headrace
