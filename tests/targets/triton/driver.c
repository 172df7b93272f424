/* Stands in for libcuda. It reads its arguments by NVIDIA's own header, and passes them on to `driver.py`. */
#include <cuda.h>
#include <stdint.h>

int (*handle)(const char *name, const int64_t *numbers, int count);

#define PASS(name, ...) handle(name, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))
#define N (int64_t)
#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define REQUIRE_BUFFER(parameters, extra)                                                                 \
    REQUIRE(!parameters && extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE && \
            extra[4] == CU_LAUNCH_PARAM_END)
#define GEOMETRY(p) p->gridDimX * p->gridDimY * p->gridDimZ, p->blockDimX * p->blockDimY * p->blockDimZ, p->sharedMemBytes
#define BUFFER(extra) N extra[1], *(size_t *)extra[3]

static __thread CUcontext contexts[8];
static __thread int depth;
#define IN_CONTEXT(call) (depth ? call : CUDA_ERROR_INVALID_CONTEXT)

CUresult cuInit(unsigned flags) { return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (CUcontext)&handle, 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = depth ? contexts[depth - 1] : NULL, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts[depth++] = context, 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { return *context = contexts[--depth], 0; }
CUresult cuGetErrorString(CUresult status, const char **text) { return *text = "refused by the stand-in", 0; }
CUresult cuCtxSynchronize(void) { return IN_CONTEXT(PASS("finish", 0)); }
CUresult cuStreamSynchronize(CUstream stream) { return IN_CONTEXT(PASS("finish", N stream)); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return *status = PASS("captures", N stream), 0; }

CUresult cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
    REQUIRE(flags == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    return *memory = malloc(bytes), 0;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return IN_CONTEXT(PASS("copy", N to, from, bytes));
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) { return IN_CONTEXT(PASS("load", N module, N image)); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return PASS("find", N function, N module, N name);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    return PASS("allow_shared", N function, value);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    REQUIRE_BUFFER(parameters, extra);
    for (unsigned i = 0; i < config->numAttrs; i++)
        REQUIRE(config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                config->attrs[i].value.programmaticStreamSerializationAllowed == 1);
    return IN_CONTEXT(PASS("launch", N config->hStream, config->numAttrs, N function, GEOMETRY(config), BUFFER(extra)));
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) { return PASS("new_graph", N graph); }
CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph graph, unsigned long long flags) { return *out = (CUgraphExec)graph, 0; }
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) { return IN_CONTEXT(PASS("launch_graph", N graph, N stream)); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return 0; }
CUresult cuGraphDestroy(CUgraph graph) { return 0; }

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *p) {
    REQUIRE_BUFFER(p->kernelParams, p->extra);
    REQUIRE(!count && !p->kern && !p->ctx);
    return PASS("add_node", N node, N graph, N p->func, GEOMETRY(p), BUFFER(p->extra));
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec graph, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *p) {
    REQUIRE_BUFFER(p->kernelParams, p->extra);
    return PASS("update_node", N graph, N node, N p->func, GEOMETRY(p), BUFFER(p->extra));
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                   const CUgraphEdgeData *edge, size_t count) {
    const int is_early = edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    REQUIRE(count == 1 && !edge->to_port && edge->from_port == (is_early ? CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC : 0));
    return PASS("add_edge", N graph, N *from, N *to, is_early);
}
