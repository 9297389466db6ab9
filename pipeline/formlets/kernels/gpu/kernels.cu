// The dictionary scan, and one step of the dictionary method. source.py prepends THREADS, SCALES_PER_THREAD,
// SHORT_SCALES (those with an out-of-reach test), SMOOTH, ORIENTED, TWIST, LOW, HIGH, the channel and column
// indices, and the profile functions `estimate_profile` (a polynomial approximation) and `evaluate_profile`.

// A candidate's score in the high 32 bits and the complement of its index in the low 32 bits, so that
// the larger key is the better candidate and the lowest index wins ties. 0 means no candidate.
typedef unsigned long long Key;

struct alignas(16) Point {
    float x, y, ax, ay, a_residual, bx, by, b_residual;
};

__device__ __forceinline__ Key make_key(float score, unsigned index) {
    return (Key)(__float_as_uint(score > 0.0f ? score : 0.0f) + 1) << 32 | ~index;
}

// Combine one value from each thread, in a fixed order. All threads get the result.
template <typename T, typename Combine>
__device__ __forceinline__ T reduce_block(T value, Combine combine) {
    __shared__ T warps[THREADS / 32];
    for (int lanes = 16; lanes; lanes /= 2) value = combine(value, __shfl_xor_sync(~0u, value, lanes));
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = warps[0];
    for (int warp = 1; warp < THREADS / 32; warp++) value = combine(value, warps[warp]);
    return value;
}

__device__ __forceinline__ float reduce_sum(float value) {
    return reduce_block(value, [](float a, float b) { return a + b; });
}

// Write the block's `top_k` largest keys. find_best_below(limit) returns this thread's largest below `limit`.
template <typename FindBestBelow>
__device__ __forceinline__ void write_top_k(FindBestBelow find_best_below, int top_k, Key* out) {
    Key thread_best = find_best_below(~0ull);
    for (int rank = 0; rank < top_k; rank++) {
        Key best = reduce_block(thread_best, [](Key a, Key b) { return a > b ? a : b; });
        if (threadIdx.x == 0) out[rank] = best;
        if (thread_best == best && rank + 1 < top_k) thread_best = find_best_below(best);
    }
}

struct Site {
    float x, y, scale, cosine, sine, concentration;

    __device__ explicit Site(const float* row)
        : x(row[SITE_X]), y(row[SITE_Y]), scale(row[SITE_SCALE]), concentration(row[SITE_CONCENTRATION]) {
        cosine = cospif(row[SITE_DIRECTION] * 0.318309886f);
        sine = sinpif(row[SITE_DIRECTION] * 0.318309886f);
    }

    __device__ float lobe(float dx, float dy, float square) const {
        return ORIENTED ? __expf(concentration * ((dx * cosine + dy * sine) * rsqrtf(square + 1e-30f) - 1)) : 1;
    }

    // Map an offset from the centre to the displacement direction. TWIST is 0 in a basis without twists.
    __device__ void apply_twist(float& dx, float& dy) const {
        if (TWIST == 0) return;
        const float x = dx;
        dx = cosine * x - TWIST * sine * dy;
        dy = cosine * dy + TWIST * sine * x;
    }
};

// Block (tile * chunks + chunk, curve) scores THREADS sites, each at SCALES_PER_THREAD scales, and writes its
// best keys.
extern "C" __global__ void __launch_bounds__(THREADS) scan(
    const float* views, int points, const float* sites, int site_count, const float* distance_factors,
    int scale_count, int top_k, Key* block_keys) {
    __shared__ Point tile[THREADS];
    const float* view = views + (long long)blockIdx.y * CHANNELS * points;
    const int chunks = (scale_count + SCALES_PER_THREAD - 1) / SCALES_PER_THREAD;
    const int first_level = blockIdx.x % chunks * SCALES_PER_THREAD;
    const int index = blockIdx.x / chunks * THREADS + threadIdx.x;
    const Site site(sites + (long long)min(index, site_count - 1) * SITE_COLUMNS);
    const float distance_scale = 1 / (site.scale * site.scale);

    float factors[SCALES_PER_THREAD], gradient[SCALES_PER_THREAD], curvature[SCALES_PER_THREAD];
#pragma unroll
    for (int r = 0; r < SCALES_PER_THREAD; r++) {
        factors[r] = distance_factors[min(first_level + r, scale_count - 1)];
        gradient[r] = 0;
        curvature[r] = 1e-30f;
    }
    for (int first = 0; first < points; first += THREADS) {
        const float* source = view + min(first + (int)threadIdx.x, points - 1);
        __syncthreads();
        tile[threadIdx.x] = {
            source[X * points], source[Y * points],
            source[AX * points], source[AY * points], source[A_RESIDUAL * points],
            source[BX * points], source[BY * points], source[B_RESIDUAL * points]};
        __syncthreads();
        for (int i = 0; i < min(THREADS, points - first); i++) {
            const Point p = tile[i];
            float dx = p.x - site.x, dy = p.y - site.y;
            const float square = dx * dx + dy * dy, lobe = site.lobe(dx, dy, square);
            const float distance = SMOOTH ? square * distance_scale
                                          : square * distance_scale * rsqrtf(square * distance_scale + 1e-30f);
            dx *= lobe;
            dy *= lobe;
            site.apply_twist(dx, dy);
            const float a = dx * p.ax + dy * p.ay, b = dx * p.bx + dy * p.by;
            const float point_gradient = a * p.a_residual + b * p.b_residual, point_curvature = a * a + b * b;
#pragma unroll
            for (int r = SCALES_PER_THREAD - 1; r >= 0; r--) {
                // Beyond its reach a candidate adds exactly zero, as do the smaller scales.
                const float x = distance * factors[r] - 1;
                if (r < SHORT_SCALES && x >= 1) break;
                const float g = estimate_profile(r < SHORT_SCALES ? x : fminf(x, 1));
                gradient[r] += g * point_gradient;
                curvature[r] += g * g * point_curvature;
            }
        }
    }

    float reductions[SCALES_PER_THREAD];
#pragma unroll
    for (int r = 0; r < SCALES_PER_THREAD; r++) {
        const float gain = fminf(fmaxf(__fdividef(gradient[r], curvature[r]), LOW), HIGH);
        reductions[r] = gain * (2 * gradient[r] - gain * curvature[r]);
    }
    const int valid_count = index < site_count ? scale_count - first_level : 0;
    auto find_best_below = [&](Key limit) {
        Key best = 0;
#pragma unroll
        for (int r = 0; r < SCALES_PER_THREAD; r++) {
            const Key key = make_key(reductions[r], (unsigned)index * scale_count + first_level + r);
            if (r < valid_count && key < limit && key > best) best = key;
        }
        return best;
    };
    write_top_k(find_best_below, top_k, block_keys + ((long long)blockIdx.y * gridDim.x + blockIdx.x) * top_k);
}

// Block `curve` selects the best of the `count` keys that the scan wrote for that curve.
extern "C" __global__ void __launch_bounds__(THREADS) choose(
    const Key* block_keys, int count, int top_k, Key* best_keys) {
    const Key* keys = block_keys + (long long)blockIdx.x * count;
    auto find_best_below = [&](Key limit) {
        Key best = 0;
        for (int i = threadIdx.x; i < count; i += THREADS) {
            if (keys[i] < limit && keys[i] > best) best = keys[i];
        }
        return best;
    };
    write_top_k(find_best_below, top_k, best_keys + (long long)blockIdx.x * top_k);
}

// A closed polygon with coordinates multiplied by (scale_x, scale_y). `xy` holds all x, then all y.
struct Polygon {
    const float* xy;
    int count;
    float scale_x, scale_y;

    __device__ float x(int i) const { return scale_x * xy[i < count ? i : 0]; }
    __device__ float y(int i) const { return scale_y * xy[count + (i < count ? i : 0)]; }
    __device__ float edge(int i) const { return hypotf(x(i + 1) - x(i), y(i + 1) - y(i)); }

    __device__ float squared_distance(float px, float py) const {
        float best = 1e30f;
        for (int i = 0; i < count; i++) {
            const float ex = x(i + 1) - x(i), ey = y(i + 1) - y(i), dx = px - x(i), dy = py - y(i);
            const float t = fminf(fmaxf(__fdividef(dx * ex + dy * ey, ex * ex + ey * ey + 1e-30f), 0), 1);
            best = fminf(best, (dx - t * ex) * (dx - t * ex) + (dy - t * ey) * (dy - t * ey));
        }
        return best;
    }

    // The mean over equally spaced samples of this polygon. All threads of the block must call it.
    __device__ float compute_mean_square(const Polygon& other, int samples) const {
        float length = 0, sum = 0, arc_start = 0;
        for (int i = threadIdx.x; i < count; i += THREADS) length += edge(i);
        length = reduce_sum(length);
        for (int sample = threadIdx.x, i = 0; sample < samples; sample += THREADS) {
            const float arc = (sample + 0.5f) * __fdividef(length, samples);
            while (i < count - 1 && arc_start + edge(i) <= arc) arc_start += edge(i++);
            const float t = __fdividef(arc - arc_start, edge(i) + 1e-30f);
            sum += other.squared_distance(x(i) + t * (x(i + 1) - x(i)), y(i) + t * (y(i + 1) - y(i)));
        }
        return __fdividef(reduce_sum(sum), samples);
    }
};

// Block `curve` computes its best candidate's optimal gain with the exact profile, warps the view's points,
// and records the gain and the new error. The views must have a fixed correspondence.
extern "C" __global__ void __launch_bounds__(THREADS) advance(
    float* views, int points, const float* sites, const float* scale_factors, int scale_count,
    const Key* best_keys, float gain_fraction, const float* targets, int target_points, const float* aspects,
    float* outcomes) {
    const int curve = blockIdx.x;
    float* view = views + (long long)curve * CHANNELS * points;
    const unsigned index = ~(unsigned)best_keys[curve];
    const Site site(sites + (long long)(index / scale_count) * SITE_COLUMNS);
    const float distance_scale = __fdividef(1, site.scale * scale_factors[index % scale_count]);
    auto displacement = [&](int i, float& dx, float& dy) {
        dx = view[X * points + i] - site.x;
        dy = view[Y * points + i] - site.y;
        const float square = dx * dx + dy * dy + 1e-30f;
        const float g = evaluate_profile(sqrtf(square) * distance_scale) * site.lobe(dx, dy, square);
        dx *= g;
        dy *= g;
        site.apply_twist(dx, dy);
    };

    float gradient = 0, curvature = 1e-30f, dx, dy;
    for (int i = threadIdx.x; i < points; i += THREADS) {
        displacement(i, dx, dy);
        gradient += dx * view[A_RESIDUAL * points + i] + dy * view[B_RESIDUAL * points + i];
        curvature += dx * dx + dy * dy;
    }
    gradient = reduce_sum(gradient);
    const float gain = fminf(
        fmaxf(__fdividef(gradient, reduce_sum(curvature)), gain_fraction * LOW), gain_fraction * HIGH);
    for (int i = threadIdx.x; i < points; i += THREADS) {
        displacement(i, dx, dy);
        view[X * points + i] += gain * dx;
        view[Y * points + i] += gain * dy;
        view[A_RESIDUAL * points + i] -= gain * dx;
        view[B_RESIDUAL * points + i] -= gain * dy;
    }
    __syncthreads();

    const float scale_x = aspects[2 * curve], scale_y = aspects[2 * curve + 1];
    const Polygon model = {view, points, scale_x, scale_y};
    const Polygon target = {targets + (long long)curve * 2 * target_points, target_points, scale_x, scale_y};
    const float to_target = model.compute_mean_square(target, points),
                to_model = target.compute_mean_square(model, points);
    if (threadIdx.x == 0) {
        outcomes[2 * curve] = gain;
        outcomes[2 * curve + 1] = sqrtf((to_target + to_model) / 2);
    }
}
