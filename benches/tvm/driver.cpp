// Calls the ops of `ops.cpp` through tvm-ffi. It reads `CASE COUNT` lines, and answers each with the last result.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <array>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

namespace ffi = tvm::ffi;

struct Malloc {
    void AllocData(DLTensor *tensor) { tensor->data = std::malloc(ffi::GetDataSize(*tensor)); }
    void FreeData(DLTensor *tensor) { std::free(tensor->data); }
};

static float &first(const ffi::Tensor &tensor) { return *static_cast<float *>(tensor.data_ptr()); }

static ffi::Tensor one_element(float value) {
    ffi::Tensor tensor = ffi::Tensor::FromNDAlloc(Malloc(), ffi::Shape({1}), {kDLFloat, 32, 1}, {kDLCPU, 0});
    first(tensor) = value;
    return tensor;
}

static DLTensor view(float *data, int64_t *shape, int64_t *strides, int rank) {
    return {data, {kDLCPU, 0}, rank, {kDLFloat, 32, 1}, shape, strides, 0};
}

constexpr int64_t MOST_ELEMENTS = 256;

static std::vector<std::array<int64_t, 3>> small_shapes() {
    std::vector<std::array<int64_t, 3>> shapes;
    for (int64_t a = 1; a <= MOST_ELEMENTS; ++a)
        for (int64_t b = 1; a * b <= MOST_ELEMENTS; ++b)
            for (int64_t c = 1; a * b * c <= MOST_ELEMENTS; ++c) shapes.push_back({a, b, c});
    return shapes;
}

int main(int, char **arguments) {
    const ffi::Module module = ffi::Module::LoadFromFile(arguments[1]);
    const ffi::Function add_one = *module->GetFunction("add_one"), axpb = *module->GetFunction("axpb");
    const ffi::Function allocating = *module->GetFunction("add_one_allocating");
    const ffi::Tensor x = one_element(3), z = one_element(5);
    ffi::Tensor y = one_element(0);

    std::string name;
    for (long count; std::cin >> name >> count;) {
        if (name == "add_one") {
            while (count--) add_one(x, y);
        } else if (name == "axpb") {
            while (count--) axpb(x, z, y, 2.0, 1);
        } else if (name == "add_one_on_views") {
            float *in = &first(x), *out = &first(y);
            while (count--) {
                int64_t one = 1;
                DLTensor x = view(in, &one, &one, 1), y = view(out, &one, &one, 1);
                add_one(ffi::TensorView(&x), ffi::TensorView(&y));
            }
        } else if (name == "add_one_new_shapes") {
            auto shapes = small_shapes();
            std::vector<float> in(MOST_ELEMENTS, 3), out(MOST_ELEMENTS);
            for (size_t at = 0; count--; at = at + 1 < shapes.size() ? at + 1 : 0) {
                int64_t *shape = shapes[at].data(), strides[] = {shape[1] * shape[2], shape[2], 1};
                DLTensor x = view(in.data(), shape, strides, 3), y = view(out.data(), shape, strides, 3);
                add_one(ffi::TensorView(&x), ffi::TensorView(&y));
            }
            first(y) = out[0];
        } else if (name == "add_one_allocating") {
            while (count--) y = allocating(x).cast<ffi::Tensor>();
        } else {
            return 2;
        }
        std::cout << first(y) << std::endl;
    }
}
