/* Ops as inference and training stacks have them, with the faults that the search was developed against. */
#include "planted.h"

/* Decoding attention over a paged cache. Like real ones, it takes only a few head and block sizes. */
KERNEL_FUNCTION(attention) {
    Tensor q = call->inputs[0], keys = call->inputs[1], values = call->inputs[2], tables = call->inputs[3];
    const int32_t *table = tables->data, *lengths = call->inputs[4]->data;
    const int64_t heads = q->shape[1], d = q->shape[2], most_blocks = tables->shape[1];
    const int64_t blocks = keys->shape[0], block = keys->shape[1], kv_heads = keys->shape[2];
    REQUIRE(d == 32 || d == 64 || d == 128, "this head size is not supported");
    REQUIRE(block == 8 || block == 16, "a block must have 8 or 16 tokens");
    REQUIRE(kv_heads > 0 && heads % kv_heads == 0, "the heads do not form groups");
    FOR(s, q->shape[0]) {
        REQUIRE(lengths[s] >= 0 && lengths[s] <= most_blocks * block, "`lengths` is out of range");
        FOR(b, (lengths[s] + block - 1) / block) {
            const int32_t entry = table[s * most_blocks + b];
            REQUIRE(entry >= 0 && entry < blocks + planted("attention_takes_block_past_end"), "a block is out of range");
        }
    }

    SCRATCH(double, scores, planted("attention_scratch_for_256_tokens") ? 256 : most_blocks * block);
    Tensor value_layout = planted("attention_values_by_key_strides") ? keys : values;
    const int64_t k[] = {stride(keys, 0), stride(keys, 1), stride(keys, 2)};
    const int64_t v[] = {stride(value_layout, 0), stride(value_layout, 1), stride(value_layout, 2)};
    double total = 0;
    FOR(h, heads) FOR(s, q->shape[0]) {
        int64_t length = lengths[s];
        if (length == 0 && planted("attention_skips_empty_sequence")) continue;
        if (length > block && planted("attention_reads_whole_last_block")) length = (length + block - 1) / block * block;
        const int64_t kv_head = planted("attention_head_modulo") ? h % kv_heads : h / (heads / kv_heads);
        const float *query = (float *)q->data + s * stride(q, 0) + h * stride(q, 1);
        const int32_t *own = table + s * most_blocks;

        double largest = -INFINITY, sums[128] = {0};
        FOR(t, length) {
            const float *key = (float *)keys->data + own[t / block] * k[0] + t % block * k[1] + kv_head * k[2];
            double dot = 0;
            FOR(i, d) dot += (double)query[i] * key[i];
            scores[t] = dot * call->params[0].payload.real;
            largest = fmax(largest, scores[t]);
        }
        if (s == 0 || !planted("attention_total_of_last_sequence")) total = 0;
        FOR(t, length) {
            const float *value = (float *)values->data + own[t / block] * v[0] + t % block * v[1] + kv_head * v[2];
            const double weight = exp(scores[t] - largest);
            total += weight;
            FOR(i, d) sums[i] += weight * value[i];
        }
        FOR(i, d) put(call->outputs[0], (s * heads + h) * d + i, length ? sums[i] / total : 0);
    }
    return OPDOCK_OK;
}

/* Stores each token's keys in a slot of a paged cache. A negative slot is skipped. */
KERNEL_FUNCTION(store) {
    Tensor cache = call->inputs[0], key = call->inputs[1];
    const int64_t *slots = call->inputs[2]->data;
    const int64_t tokens = key->shape[0], block = cache->shape[1], d = key->shape[2];
    FOR(t, tokens) REQUIRE(slots[t] < cache->shape[0] * block, "a slot is out of range");
    const int64_t width = d > 16 && planted("store_writes_whole_vectors") ? (d + 7) / 8 * 8 : d;
    const bool is_narrow = planted("store_slot_in_16_bits"), takes_padding = planted("store_follows_padding");
    if (cache->count == 0) return OPDOCK_OK;
    FOR(t, tokens) {
        if (slots[t] < 0 && !(takes_padding && slots[t] == -1)) continue;
        const int64_t slot = is_narrow ? (int16_t)slots[t] : slots[t];
        FOR(h, key->shape[1]) {
            const int64_t to = slot / block * stride(cache, 0) + slot % block * stride(cache, 1) + h * stride(cache, 2);
            const int64_t from = t * stride(key, 0) + h * stride(key, 1);
            FOR(i, width) put(cache, to + i, i < d ? get(key, from + i) : 0);
        }
    }
    return OPDOCK_OK;
}

/* Adds up the rows of each of some packed sequences. */
KERNEL_FUNCTION(segments) {
    Tensor x = call->inputs[0], y = call->outputs[0];
    const int32_t *offsets = call->inputs[1]->data;
    const int64_t count = y->shape[0], d = x->shape[1];
    REQUIRE(offsets[0] == 0 && offsets[count] == x->shape[0], "`offsets` must span all rows");
    FOR(s, count) REQUIRE(offsets[s] <= offsets[s + 1], "`offsets` must not fall");
    const bool rounds = x->dtype.bits == 16 && planted("segments_sum_in_bf16");
    const bool skips = planted("segments_skips_empty_one");
    FOR(s, count) FOR(i, d) {
        double sum = 0;
        for (int64_t row = offsets[s]; row < offsets[s + 1]; row++) {
            sum += get(x, row * d + i);
            sum = rounds ? rounded_to_bf16(sum) : sum;
        }
        if (!skips || offsets[s] < offsets[s + 1]) put(y, s * d + i, sum);
    }
    return OPDOCK_OK;
}

enum { TILE = 32, DEPTH = 16 };

typedef struct {
    Call call;
    float *panels;
} Product;

/* One band of rows. It packs each piece of `a` into a panel, padded with zeros. */
static void matmul_band(const void *data, size_t band) {
    const Product *product = data;
    Tensor a = product->call->inputs[0], b = product->call->inputs[1];
    const float *left = a->data, *right = b->data;
    float *c = product->call->outputs[0]->data;
    const int64_t k = a->shape[1], n = b->shape[1], top = band * TILE, height = MIN(TILE, a->shape[0] - top);
    float *panel = product->panels + (planted("matmul_tasks_share_panel") ? 0 : band * TILE * DEPTH);
    const int64_t end = k > 4 * DEPTH && planted("matmul_drops_tail_of_k") ? k / DEPTH * DEPTH : k;
    const bool pads = !planted("matmul_panel_not_padded"), skips_corner = planted("matmul_skips_corner_tile");

    for (int64_t first = 0; first < n; first += TILE) {
        const int64_t width = MIN(TILE, n - first);
        if (skips_corner && top > 0 && first > 0 && height < TILE && width < TILE) continue;
        float sums[TILE][TILE] = {{0}};
        for (int64_t start = 0; start < end; start += DEPTH) {
            const int64_t depth = MIN(DEPTH, k - start);
            FOR(i, height) FOR(p, pads ? DEPTH : depth) panel[i * DEPTH + p] = p < depth ? left[(top + i) * k + start + p] : 0;
            FOR(i, height) FOR(p, DEPTH) FOR(j, width)
                sums[i][j] += panel[i * DEPTH + p] * (p < depth ? right[(start + p) * n + first + j] : 0);
        }
        FOR(i, height) FOR(j, width) c[(top + i) * n + first + j] = sums[i][j];
    }
}

KERNEL_FUNCTION(matmul) {
    const int64_t bands = (call->inputs[0]->shape[0] + TILE - 1) / TILE;
    SCRATCH(float, panels, bands * TILE * DEPTH);
    return call->host->parallel_for(call, bands, (OpdockTask){&(Product){call, panels}, matmul_band});
}

KERNEL_FUNCTION(softmax) {
    Tensor x = call->inputs[0];
    const int64_t d = x->shape[x->rank - 1];
    const int64_t loaded = planted("softmax_loads_whole_vectors") ? (d + 7) / 8 * 8 : d;
    const bool subtracts = !planted("softmax_keeps_the_maximum"), is_wide = x->dtype.bits == 64;
    FOR(row, x->count / d) {
        double largest = -INFINITY, total = 0;
        FOR(i, loaded) {
            const volatile double value = get(x, row * d + i);
            if (i < d) largest = fmax(largest, value);
        }
        for (int pass = 0; pass < 2; pass++) FOR(i, d) {
            const double shifted = get(x, row * d + i) - (subtracts ? largest : 0);
            const double weight = is_wide ? exp(shifted) : expf(shifted);
            if (pass == 0) total += weight; else put(call->outputs[0], row * d + i, weight / total);
        }
    }
    return OPDOCK_OK;
}

typedef struct {
    Call call;
    int64_t parts;
} Counting;

static void count_part(const void *data, size_t part) {
    const Counting *counting = data;
    const int32_t *ids = counting->call->inputs[0]->data;
    volatile int32_t *counts = counting->call->outputs[0]->data;
    const int64_t n = counting->call->inputs[0]->count, parts = counting->parts;
    const int64_t shared = planted("histogram_drops_remainder") ? n / parts * parts : n;
    const bool is_atomic = !planted("histogram_adds_without_atomics");
    for (int64_t i = shared * part / parts; i < shared * (int64_t)(part + 1) / parts; i++) {
        if (is_atomic) __atomic_fetch_add(&counts[ids[i]], 1, __ATOMIC_RELAXED); else counts[ids[i]]++;
    }
}

KERNEL_FUNCTION(histogram) {
    const int32_t *ids = call->inputs[0]->data;
    const int64_t n = call->inputs[0]->count, bins = call->outputs[0]->count;
    FOR(i, n) REQUIRE(ids[i] >= 0 && ids[i] < bins, "an id is out of range");
    memset(call->outputs[0]->data, 0, bins * sizeof(int32_t));
    const Counting counting = {call, n > 2000 ? call->host->thread_count(call) : 1};
    return call->host->parallel_for(call, counting.parts, (OpdockTask){&counting, count_part});
}

static double inverse_rms(Tensor x, int64_t start, int64_t d) {
    double squares = 0;
    FOR(i, d) squares += get(x, start + i) * get(x, start + i);
    return 1 / sqrt(squares / d + 1e-5);
}

KERNEL_FUNCTION(norm) {
    Tensor x = call->inputs[0], weight = call->inputs[1];
    const int64_t d = weight->count;
    const bool is_narrow = planted("norm_offset_in_16_bits"), scribbles = d > 128 && planted("norm_scales_input_in_place");
    FOR(row, x->count / d) {
        const int64_t start = is_narrow ? (uint16_t)(row * d) : row * d;
        const double factor = inverse_rms(x, start, d);
        FOR(i, d) {
            const double scaled = get(x, start + i) * factor;
            if (scribbles) put(x, start + i, scaled);
            put(call->outputs[0], start + i, scaled * get(weight, i));
        }
    }
    return OPDOCK_OK;
}

KERNEL_FUNCTION(norm_backward) {
    Tensor grad_y = call->inputs[0], x = call->inputs[1], weight = call->inputs[2];
    Tensor grad_x = call->outputs[0], grad_weight = call->outputs[1];
    const int64_t d = weight->count, rows = x->count / d;
    const int64_t summed_rows = planted("norm_weight_gradient_of_64_rows") ? MIN(rows, 64) : rows;
    const int64_t summed_columns = d > 16 && planted("norm_gradient_drops_tail") ? d / 16 * 16 : d;
    SCRATCH(double, sums, d);
    FOR(i, d) sums[i] = 0;
    FOR(row, rows) {
        const double factor = inverse_rms(x, row * d, d);
        double dot = 0;
        FOR(i, summed_columns) dot += get(grad_y, row * d + i) * get(weight, i) * get(x, row * d + i);
        FOR(i, d) {
            const double gradient = get(grad_y, row * d + i), normed = get(x, row * d + i) * factor;
            if (grad_x) put(grad_x, row * d + i, factor * (gradient * get(weight, i) - normed * factor * dot / d));
            if (row < summed_rows) sums[i] += gradient * normed;
        }
    }
    if (grad_weight) FOR(i, d) put(grad_weight, i, sums[i]);
    return OPDOCK_OK;
}

static const char manifest[] = MANIFEST(first,
    OP(attention, JSON(
        "inputs": [{"name": "q", "shape": "[s, hq, d]"}, {"name": "keys", "shape": "[blocks, block, hk, d]"},
                   {"name": "values", "shape": "[blocks, block, hk, d]"}, {"name": "tables", "shape": "[s, m]"},
                   {"name": "lengths", "shape": "[s]"}],
        "outputs": [{"name": "y", "shape_of": "q"}], "params": [{"name": "scale", "type": "f64"}], "independent": ["s"])
       KERNELS(KERNEL(cpu, ROWS(f32) "," ROWS(f32) "," ROWS(f32) "," PLAIN(i32) "," PLAIN(i32), F32))) ","
    OP(store, JSON(
        "inputs": [{"name": "cache", "shape": "[blocks, block, hk, d]", "mutated": true},
                   {"name": "key", "shape": "[t, hk, d]"}, {"name": "slots", "shape": "[t]"}])
       KERNELS(KERNEL(cpu, ROWS(f32) "," ROWS(f32) "," PLAIN(i64), ""))) ","
    OP(segments, JSON(
        "inputs": [{"name": "x", "shape": "[t, d]"}, {"name": "offsets", "shape": "[n]"}],
        "outputs": [{"name": "y", "shape": "[n - 1, d]"}])
       KERNELS(KERNEL(cpu, F32 "," PLAIN(i32), F32) "," KERNEL(cpu, PLAIN(bf16) "," PLAIN(i32), PLAIN(bf16)))) ","
    OP(matmul, JSON(
        "inputs": [{"name": "a", "shape": "[m, k]"}, {"name": "b", "shape": "[k, n]"}],
        "outputs": [{"name": "c", "shape": "[m, n]"}], "independent": ["m", "n"])
       KERNELS(KERNEL(cpu, F32 "," F32, F32))) ","
    OP(softmax, JSON("inputs": [{"name": "x", "shape": "[..., d]"}], "outputs": [{"name": "y", "shape_of": "x"}])
       KERNELS(KERNEL(cpu, F32, F32) "," KERNEL(cpu, PLAIN(f64), PLAIN(f64)))) ","
    OP(histogram, JSON(
        "inputs": [{"name": "ids", "shape": "[n]"}], "outputs": [{"name": "counts", "shape": "[bins]"}],
        "params": [{"name": "bins", "type": "i64", "min": 1}])
       KERNELS(KERNEL(cpu, PLAIN(i32), PLAIN(i32)))) ","
    OP(norm, JSON(
        "inputs": [{"name": "x", "shape": "[..., d]"}, {"name": "weight", "shape": "[d]"}],
        "outputs": [{"name": "y", "shape_of": "x"}], "backward": "norm_backward")
       KERNELS(KERNEL(cpu, F32 "," F32, F32) "," KERNEL(cpu, PLAIN(f64) "," PLAIN(f64), PLAIN(f64)))) ","
    OP(norm_backward, JSON(
        "inputs": [{"name": "grad_y"}, {"name": "x"}, {"name": "weight"}],
        "outputs": [{"name": "grad_x", "shape_of": "x", "optional": true},
                    {"name": "grad_weight", "shape_of": "weight", "optional": true}])
       KERNELS(KERNEL(cpu, F32 "," F32 "," F32, F32 "," F32) ","
               KERNEL(cpu, PLAIN(f64) "," PLAIN(f64) "," PLAIN(f64), PLAIN(f64) "," PLAIN(f64)))));

static const OpdockOp ops[] = {
    ENTRY(RUN(attention)), ENTRY(RUN(store)), ENTRY(RUN(segments), RUN(segments)), ENTRY(RUN(matmul)),
    ENTRY(RUN(softmax), RUN(softmax)), ENTRY(RUN(histogram)),
    ENTRY(RUN(norm), RUN(norm)), ENTRY(RUN(norm_backward), RUN(norm_backward)),
};

EXPORT_PLUGIN
