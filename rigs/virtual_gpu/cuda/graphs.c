// A graph is its commands in the order of their capture. It replays on one stream, so its branches
// do not overlap.
#include <stdlib.h>
#include <string.h>

#include "driver.h"

CUgraph graph_create(void)
{
    static _Atomic cuuint64_t made;
    CUgraph graph = calloc(1, sizeof(*graph));
    graph->id = ++made;
    return graph;
}

void graph_append(CUgraph graph, const struct command *commands, int count)
{
    if (graph->count + count > graph->room) {
        graph->room = 2 * (graph->count + count);
        graph->commands = realloc(graph->commands, graph->room * sizeof(*commands));
    }
    memcpy(graph->commands + graph->count, commands, count * sizeof(*commands));
    graph->count += count;
}

CUresult graph_instantiate(CUgraphExec *made, CUgraph graph)
{
    CUgraph twin = graph_create();
    graph_append(twin, graph->commands, graph->count);
    *made = (CUgraphExec)twin;
    return CUDA_SUCCESS;
}

CUresult graph_launch(CUgraphExec executable, CUstream stream)
{
    CUgraph graph = (CUgraph)executable;
    if (!graph)
        return CUDA_ERROR_INVALID_VALUE;
    for (int i = 0; i < graph->count; i += graph->commands[i].parts)
        TRY(submit(stream, &graph->commands[i], graph->commands[i].parts));
    return CUDA_SUCCESS;
}

CUresult graph_destroy(void *graph)
{
    if (!graph)
        return CUDA_ERROR_INVALID_VALUE;
    free(((CUgraph)graph)->commands);
    free(graph);
    return CUDA_SUCCESS;
}
