// A preloaded tool that stands between a profiler and CUPTI.
#include <cupti.h>

int wrapped_calls;

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    wrapped_calls++;
    return CUPTI_SUCCESS;
}
