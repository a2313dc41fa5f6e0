// A parallel loop that never waits for a thread that has not started.
//
// A decode step runs hundreds of loops of a few microseconds each. OpenMP ends each one by waiting for all of its
// threads, so whenever another process has one of the cores, every loop waits for the scheduler. Here the threads
// take tasks from a counter instead, and the caller does whatever no helper has come to take.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

class ThreadPool {
 public:
  using Task = std::function<void(int64_t)>;

  // Run task(0) to task(count - 1) on up to `threads` threads, this one included. Only one caller at a time.
  void run(int threads, int64_t count, const Task& task) {
    for (; helpers_ < threads - 1; helpers_++) std::thread([this] { help(); }).detach();
    task_ = &task, count_ = count;
    unfinished_ = count;
    unclaimed_ = count;  // This publishes the loop, so it comes last.
    if (sleepers_ > 0) {
      std::lock_guard hold(sleep_lock_);
      wake_up_.notify_all();
    }
    work();
    // A helper that takes this long has lost its core in the middle of a task, and may be waiting for ours.
    while (!spin_until([this] { return unfinished_ == 0; }, kWaitForHelper)) std::this_thread::yield();
  }

 private:
  static constexpr std::chrono::microseconds kWaitForHelper{50}, kWaitForWork{200};

  void work() {
    // The decrement is the claim. If a thread is late for one loop, it either finds nothing left or claims a task of
    // the next. Either is fine, since it reads `task_` only afterwards, and `run` waits for every claimed task.
    while (unclaimed_ > 0) {
      const int64_t left = unclaimed_--;
      if (left <= 0) return;
      (*task_)(count_ - left);
      unfinished_--;
    }
  }

  // Spin through the gaps within a step, and sleep through longer ones.
  [[noreturn]] void help() {
    const auto has_work = [this] { return unclaimed_ > 0; };
    for (;; work()) {
      if (spin_until(has_work, kWaitForWork)) continue;
      std::unique_lock hold(sleep_lock_);
      sleepers_++;
      wake_up_.wait(hold, has_work);
      sleepers_--;
    }
  }

  template <typename Condition>
  static bool spin_until(Condition condition, std::chrono::microseconds limit) {
    for (const auto deadline = std::chrono::steady_clock::now() + limit; !condition();) {
      if (std::chrono::steady_clock::now() > deadline) return false;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    return true;
  }

  const Task* task_ = nullptr;
  int64_t count_ = 0;
  int helpers_ = 0;
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0}, sleepers_{0};
  std::mutex sleep_lock_;
  std::condition_variable wake_up_;
};
