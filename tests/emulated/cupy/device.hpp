// Enough of CUDA to run the project's kernels on the host. A block's threads are coroutines that
// take turns from one barrier to the next. Blocks run one after another.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static thread_local
#define __expf expf
#define sinpif(x) float(std::sin(M_PI * (x)))
#define cospif(x) float(std::cos(M_PI * (x)))
#define rsqrtf(x) (1 / sqrtf(x))
#define __fdividef(a, b) (float(a) / float(b))
using std::min;

struct Index {
    unsigned x, y;
};
static thread_local Index threadIdx, blockIdx, gridDim;

struct Thread {
    ucontext_t context;
    std::vector<char> stack = std::vector<char>(1 << 15);
    unsigned long long lanes[2];
    int shuffles, barriers;
    bool at_barrier, ended;
};
static thread_local std::vector<Thread> threads;
static thread_local ucontext_t scheduler;
static thread_local std::function<void()> body;

inline void yield() { swapcontext(&threads[threadIdx.x].context, &scheduler); }

inline void __syncthreads() {
    threads[threadIdx.x].at_barrier = true;
    threads[threadIdx.x].barriers++;
    yield();
}

template <typename T>
T __shfl_xor_sync(unsigned, T value, int lanes) {
    const int side = threads[threadIdx.x].shuffles++ % 2;
    std::memcpy(&threads[threadIdx.x].lanes[side], &value, sizeof value);
    yield();
    std::memcpy(&value, &threads[threadIdx.x ^ lanes].lanes[side], sizeof value);
    return value;
}

inline unsigned __float_as_uint(float value) {
    unsigned bits;
    std::memcpy(&bits, &value, sizeof bits);
    return bits;
}

// Each warp runs alone up to its next barrier, so a missing barrier gives a wrong result.
// Returns false if the threads did not all reach the same barriers.
inline bool run_block() {
    for (Thread& thread : threads) {
        getcontext(&thread.context);
        thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
        thread.context.uc_link = &scheduler;
        thread.shuffles = thread.barriers = thread.ended = 0;
        makecontext(&thread.context, [] { body(), threads[threadIdx.x].ended = true; }, 0);
    }
    while (!threads[0].ended) {
        for (unsigned first = 0; first < threads.size(); first += 32) {
            for (threads[first].at_barrier = false; !threads[first].at_barrier && !threads[first].ended;) {
                for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++) {
                    if (threads[threadIdx.x].ended) return false;
                    swapcontext(&scheduler, &threads[threadIdx.x].context);
                }
            }
        }
        for (Thread& thread : threads) {
            if (thread.barriers != threads[0].barriers || thread.ended != threads[0].ended) return false;
        }
    }
    return true;
}

// Returns 1 for arguments of the wrong count or size, and 2 for unmatched barriers.
template <typename... Arguments>
int launch(void (*kernel)(Arguments...), const int* shape, void** values, const int* sizes, int count) {
    const std::vector<int> wanted = {sizeof(Arguments)...};
    if (wanted != std::vector<int>(sizes, sizes + count)) return 1;
    body = [&] {
        [&]<size_t... i>(std::index_sequence<i...>) {
            kernel(*static_cast<Arguments*>(values[i])...);
        }(std::index_sequence_for<Arguments...>());
    };
    gridDim = {unsigned(shape[0]), unsigned(shape[1])};
    threads.resize(shape[2]);
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++) {
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
            if (!run_block()) return 2;
        }
    }
    return 0;
}
