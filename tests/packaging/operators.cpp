// Operators in C++ for a package to carry. Torch's stable interface compiles in a fraction of the time of the full one.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

using torch::stable::Tensor;

static float &item(const Tensor &x, int64_t i) { return static_cast<float *>(x.data_ptr())[i * x.stride(0)]; }

static Tensor running_sum(Tensor x, double start) {
    STD_TORCH_CHECK(x.dim() == 1, "running_sum takes a vector");
    Tensor result = torch::stable::empty_like(x);
    for (int64_t i = 0; i < x.size(0); i++) item(result, i) = start += item(x, i);
    return result;
}

static void add_index(Tensor x) {
    for (int64_t i = 0; i < x.size(0); i++) item(x, i) += i;
}

STABLE_TORCH_LIBRARY(carried, library) {
    library.def("running_sum(Tensor x, float start=0.0) -> Tensor");
    library.def("add_index(Tensor(a!) x) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(carried, CPU, library) {
    library.impl("running_sum", TORCH_BOX(&running_sum));
    library.impl("add_index", TORCH_BOX(&add_index));
}
