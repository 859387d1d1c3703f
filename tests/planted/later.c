/* More ops with faults, which were written only after the search was finished. */
#include "planted.h"

/* Turns the first `r` elements of each head, pairing i with i + r / 2. */
KERNEL_FUNCTION(rotary) {
    Tensor q = call->inputs[0], table = call->inputs[2];
    const int64_t *positions = call->inputs[1]->data;
    const int64_t d = q->shape[2], r = table->shape[1];
    REQUIRE(r % 2 == 0 && d % 2 == 0 && r <= d, "the rotated part must be even, and fit in a head");
    FOR(t, q->shape[0]) REQUIRE(positions[t] >= 0 && positions[t] < table->shape[0], "a position is out of range");
    const int64_t head_stride = planted("rotary_heads_lie_together") ? d : stride(q, 1);
    const int64_t partner = planted("rotary_pairs_across_whole_head") ? d / 2 : r / 2;
    FOR(t, q->shape[0]) FOR(h, q->shape[1]) FOR(i, r / 2) {
        const int64_t at = t * stride(q, 0) + h * head_stride + i;
        const double cos = get(table, positions[t] * r + i), sin = get(table, positions[t] * r + r / 2 + i);
        const double a = get(q, at), b = get(q, at + partner);
        put(q, at, a * cos - b * sin);
        put(q, at + partner, b * cos + a * sin);
    }
    return OPDOCK_OK;
}

/* Adds one choice of one token to that token's row. */
static void add_expert(const void *data, size_t pair) {
    Call call = data;
    Tensor weights = call->inputs[1];
    const int64_t n = weights->shape[1], k = weights->shape[2], token = pair / call->inputs[2]->shape[1];
    const int32_t id = ((int32_t *)call->inputs[2]->data)[pair];
    const float *x = (float *)call->inputs[0]->data + token * k;
    const float *w = (float *)weights->data + (planted("experts_id_in_8_bits") ? (int8_t)id : id) * n * k;
    float *y = (float *)call->outputs[0]->data + token * n;
    FOR(j, n) {
        float sum = y[j];
        FOR(i, k) sum += x[i] * w[j * k + i];
        y[j] = sum;
    }
}

static void add_experts_of_token(const void *data, size_t token) {
    const int64_t choices = ((Call)data)->inputs[2]->shape[1];
    FOR(choice, choices) add_expert(data, token * choices + choice);
}

/* A mixture of experts: each token's row is the sum of its products with some of the matrices. */
KERNEL_FUNCTION(experts) {
    Tensor ids = call->inputs[2], y = call->outputs[0];
    FOR(i, ids->count) {
        const int32_t id = ((int32_t *)ids->data)[i];
        REQUIRE(id >= 0 && id < call->inputs[1]->shape[0], "there is no such expert");
    }
    const int64_t n = y->shape[1], cleared = planted("experts_clears_512_columns") ? MIN(n, 512) : n;
    FOR(t, y->shape[0]) memset((float *)y->data + t * n, 0, cleared * sizeof(float));
    if (planted("experts_tasks_share_a_row")) return call->host->parallel_for(call, ids->count, (OpdockTask){call, add_expert});
    return call->host->parallel_for(call, y->shape[0], (OpdockTask){call, add_experts_of_token});
}

/* 4-bit weights to floats, with a scale for each 32. */
KERNEL_FUNCTION(unpack) {
    Tensor scales = call->inputs[0], packed = call->inputs[1];
    const int64_t groups = scales->shape[1];
    const int64_t row = groups > 4 && planted("unpack_scales_padded_to_four") ? (groups + 3) / 4 * 4 : groups;
    FOR(n, scales->shape[0]) FOR(i, 32 * groups) {
        const int nibble = ((uint8_t *)packed->data)[n * 16 * groups + i / 2] >> 4 * (i % 2) & 15;
        put(call->outputs[0], n * 32 * groups + i, (nibble - 8) * get(scales, n * row + i / 32));
    }
    return OPDOCK_OK;
}

/* Products of u8 rows with an i8 vector. */
KERNEL_FUNCTION(dot) {
    const uint8_t *a = call->inputs[0]->data;
    const int8_t *b = call->inputs[1]->data;
    const int64_t k = call->inputs[1]->count, paired = planted("dot_pairs_saturate") ? k / 32 * 32 : 0;
    FOR(row, call->outputs[0]->count) {
        int64_t sum = 0;
        for (int64_t i = 0; i < paired; i += 2) sum += fmax(-32768, fmin(32767, a[row * k + i] * b[i] + a[row * k + i + 1] * b[i + 1]));
        for (int64_t i = paired; i < k; i++) sum += a[row * k + i] * b[i];
        ((int64_t *)call->outputs[0]->data)[row] = sum;
    }
    return OPDOCK_OK;
}

/* A causal convolution of each channel with its own short filter. */
KERNEL_FUNCTION(conv) {
    Tensor x = call->inputs[0], filter = call->inputs[1];
    const int64_t channels = x->shape[1], length = x->shape[2], width = filter->shape[1];
    REQUIRE(width >= 2 && width <= 4, "a filter must have 2 to 4 taps");
    const bool leaks = planted("conv_reads_previous_channel");
    FOR(row, x->shape[0] * channels) FOR(t, length) {
        double sum = 0;
        FOR(j, width) {
            const bool is_inside = leaks ? row * length + t >= j : t >= j;
            if (is_inside) sum += get(filter, row % channels * width + j) * get(x, row * length + t - j);
        }
        put(call->outputs[0], row * length + t, sum);
    }
    return OPDOCK_OK;
}

KERNEL_FUNCTION(conv_backward) {
    Tensor grad_y = call->inputs[0], filter = call->inputs[1];
    const int64_t channels = grad_y->shape[1], length = grad_y->shape[2], width = filter->shape[1];
    const bool cuts = planted("conv_gradient_stops_at_chunk");
    if (call->outputs[0]) FOR(row, grad_y->shape[0] * channels) FOR(t, length) {
        const int64_t end = cuts ? MIN(length, t / 128 * 128 + 128) : length;
        double sum = 0;
        FOR(j, MIN(width, end - t)) sum += get(filter, row % channels * width + j) * get(grad_y, row * length + t + j);
        put(call->outputs[0], row * length + t, sum);
    }
    return OPDOCK_OK;
}

static double log_sum_exp(Tensor x, int64_t start, int64_t count) {
    double largest = -INFINITY, total = 0;
    FOR(i, count) largest = fmax(largest, get(x, start + i));
    FOR(i, count) total += exp(get(x, start + i) - largest);
    return largest + log(total);
}

/* Cross entropy of each row. One whose label is `ignored` has a loss of 0. */
KERNEL_FUNCTION(entropy) {
    Tensor logits = call->inputs[0];
    const int64_t *labels = call->inputs[1]->data, classes = logits->shape[1], ignored = call->params[0].payload.integer;
    FOR(n, logits->shape[0]) {
        const int64_t label = labels[n];
        REQUIRE(label == ignored || (label >= 0 && label < classes), "a label is out of range");
        put(call->outputs[0], n, label == ignored ? 0 : log_sum_exp(logits, n * classes, classes) - get(logits, n * classes + label));
    }
    return OPDOCK_OK;
}

KERNEL_FUNCTION(entropy_backward) {
    Tensor logits = call->inputs[1];
    const int64_t *labels = call->inputs[2]->data, classes = logits->shape[1], ignored = call->params[0].payload.integer;
    const bool forgets = planted("entropy_gradient_of_ignored_rows");
    if (call->outputs[0]) FOR(n, logits->shape[0]) {
        const double total = log_sum_exp(logits, n * classes, classes);
        const double gradient = labels[n] == ignored && !forgets ? 0 : get(call->inputs[0], n);
        FOR(i, classes) put(call->outputs[0], n * classes + i, gradient * (exp(get(logits, n * classes + i) - total) - (i == labels[n])));
    }
    return OPDOCK_OK;
}

/* Running sums, in as many chunks as there are threads. */
KERNEL_FUNCTION(scan) {
    Tensor x = call->inputs[0];
    const int64_t n = x->count, chunks = n > 4096 ? call->host->thread_count(call) : 1;
    const bool forgets = planted("scan_carries_one_chunk");
    double carry = 0;
    FOR(chunk, chunks) {
        double own = 0;
        for (int64_t i = n * chunk / chunks; i < n * (chunk + 1) / chunks; i++) put(call->outputs[0], i, carry + (own += get(x, i)));
        carry = forgets ? own : carry + own;
    }
    return OPDOCK_OK;
}

KERNEL_FUNCTION(variance) {
    Tensor x = call->inputs[0];
    const int64_t d = x->shape[1];
    const bool cancels = x->dtype.bits == 32 && planted("variance_by_squares");
    FOR(row, x->shape[0]) {
        double mean = 0, squares = 0, deviations = 0;
        FOR(i, d) mean += get(x, row * d + i) / d;
        FOR(i, d) squares += pow(get(x, row * d + i), 2) / d;
        FOR(i, d) deviations += pow(get(x, row * d + i) - mean, 2) / d;
        put(call->outputs[0], row, cancels ? (float)squares - (float)(mean * mean) : deviations);
    }
    return OPDOCK_OK;
}

#define F64 PLAIN(f64)
#define IGNORED JSON("params": [{"name": "ignored", "type": "i64", "default": -100}])

static const char manifest[] = MANIFEST(later,
    OP(rotary, JSON(
        "inputs": [{"name": "q", "shape": "[t, h, d]", "mutated": true}, {"name": "positions", "shape": "[t]"},
                   {"name": "table", "shape": "[p, r]"}])
       KERNELS(KERNEL(cpu, ROWS(f32) "," PLAIN(i64) "," F32, ""))) ","
    OP(experts, JSON(
        "inputs": [{"name": "x", "shape": "[t, k]"}, {"name": "weights", "shape": "[e, n, k]"},
                   {"name": "ids", "shape": "[t, choices]"}],
        "outputs": [{"name": "y", "shape": "[t, n]"}])
       KERNELS(KERNEL(cpu, F32 "," F32 "," PLAIN(i32), F32))) ","
    OP(unpack, JSON(
        "inputs": [{"name": "scales", "shape": "[n, groups]"}, {"name": "packed", "shape": "[n, 16 * groups]"}],
        "outputs": [{"name": "y", "shape": "[n, 32 * groups]"}])
       KERNELS(KERNEL(cpu, F32 "," PLAIN(u8), F32))) ","
    OP(dot, JSON(
        "inputs": [{"name": "a", "shape": "[n, k]"}, {"name": "b", "shape": "[k]"}], "outputs": [{"name": "y", "shape": "[n]"}])
       KERNELS(KERNEL(cpu, PLAIN(u8) "," PLAIN(i8), PLAIN(i64)))) ","
    OP(conv, JSON(
        "inputs": [{"name": "x", "shape": "[b, c, l]"}, {"name": "filter", "shape": "[c, width]"}],
        "outputs": [{"name": "y", "shape_of": "x"}], "independent": ["b", "c"], "backward": "conv_backward")
       KERNELS(KERNEL(cpu, F32 "," F32, F32))) ","
    OP(conv_backward, JSON(
        "inputs": [{"name": "grad_y"}, {"name": "filter"}],
        "outputs": [{"name": "grad_x", "shape_of": "grad_y", "optional": true}])
       KERNELS(KERNEL(cpu, F32 "," F32, F32))) ","
    OP(entropy, JSON(
        "inputs": [{"name": "logits", "shape": "[n, classes]"}, {"name": "labels", "shape": "[n]"}],
        "outputs": [{"name": "loss", "shape": "[n]"}], "backward": "entropy_backward",) IGNORED
       KERNELS(KERNEL(cpu, F32 "," PLAIN(i64), F32))) ","
    OP(entropy_backward, JSON(
        "inputs": [{"name": "grad_loss"}, {"name": "logits"}, {"name": "labels"}],
        "outputs": [{"name": "grad_logits", "shape_of": "logits", "optional": true}],) IGNORED
       KERNELS(KERNEL(cpu, F32 "," F32 "," PLAIN(i64), F32))) ","
    OP(scan, JSON("inputs": [{"name": "x", "shape": "[n]"}], "outputs": [{"name": "y", "shape_of": "x"}]) ONE_TO_ONE) ","
    OP(variance, JSON("inputs": [{"name": "x", "shape": "[n, d]"}], "outputs": [{"name": "y", "shape": "[n]"}])
       KERNELS(KERNEL(cpu, F32, F32) "," KERNEL(cpu, F64, F64))));

static const OpdockOp ops[] = {
    ENTRY(RUN(rotary)), ENTRY(RUN(experts)), ENTRY(RUN(unpack)), ENTRY(RUN(dot)), PAIR(conv), PAIR(entropy),
    ENTRY(RUN(scan)), ENTRY(RUN(variance), RUN(variance)),
};

EXPORT_PLUGIN
