// Implements stream capture and graphs. A graph holds the work that was queued, with its arguments and addresses as they
// were then, and runs it in that order.
#include "state.h"

namespace {

using Graph = std::shared_ptr<const std::vector<Work>>;

}  // namespace

API cuStreamBeginCapture_v2(Stream* stream, int mode) {
    NEEDS_CONTEXT;
    if (!stream) return CAPTURE_UNSUPPORTED;
    if (mode < GLOBAL || mode > RELAXED) return INVALID_VALUE;
    if ((*stream)->capture) return ILLEGAL_STATE;
    auto capture = std::make_shared<Capture>(CaptureMode(mode), std::this_thread::get_id());
    captures.insert(capture);
    return join(*stream, capture), SUCCESS;
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
    NEEDS_CONTEXT;
    *graph = nullptr;
    if (!stream || !(*stream)->capture) return ILLEGAL_STATE;
    std::shared_ptr<Capture> capture = (*stream)->capture;
    if (capture->streams.front() != *stream) return capture->refuse(CAPTURE_UNMATCHED);
    if (capture->mode != RELAXED && capture->thread != std::this_thread::get_id()) return CAPTURE_WRONG_THREAD;

    bool is_joined = (*stream)->follows.size() == capture->nodes.size();
    for (const Stream& member : std::exchange(capture->streams, {})) member->capture = nullptr, member->follows.clear();
    captures.erase(capture);
    if (capture->is_invalid) return CAPTURE_INVALIDATED;
    if (!is_joined) return CAPTURE_UNJOINED;
    counters.captures++;
    return *graph = new Graph(std::make_shared<const std::vector<Work>>(std::move(capture->nodes))), SUCCESS;
}

API cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long flags) {
    NEEDS_CONTEXT;
    if (!graph || flags) return INVALID_VALUE;
    if (refuses_graphs) return OUT_OF_MEMORY;
    counters.graphs++;
    return *executable = new Graph(*graph), SUCCESS;
}

API cuGraphLaunch(Graph* executable, Stream* stream) {
    NEEDS_CONTEXT;
    if (!executable) return INVALID_VALUE;
    if (stream && (*stream)->capture) return (*stream)->capture->refuse(CAPTURE_UNSUPPORTED);
    counters.graph_launches++;
    return push(stream, [nodes = *executable] {
        for (const Work& node : *nodes) {
            if (int status = node()) return status;
        }
        return int(SUCCESS);
    });
}

API cuGraphDestroy(Graph* graph) {
    NEEDS_CONTEXT;
    return delete graph, SUCCESS;
}

API cuGraphExecDestroy(Graph* executable) {
    NEEDS_CONTEXT;
    counters.graphs--;
    return delete executable, SUCCESS;
}
