// Guards the plans and the scratch memory that calls share.
#pragma once

#include <pthread.h>

#include <mutex>

namespace batchops {

inline std::mutex shared_state_mutex;

// A child would otherwise inherit the mutex locked by a thread that it does not have.
inline const int held_across_fork =
    pthread_atfork([] { shared_state_mutex.lock(); }, [] { shared_state_mutex.unlock(); },
                   [] { shared_state_mutex.unlock(); });

}  // namespace batchops
