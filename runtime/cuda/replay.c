/* Submits a batch of launches, as a CUDA graph when the same kernels have come in this order before.
 *
 * A graph holds no memory of its own. Before each replay it is given the arguments of the batch in
 * hand, so a replay does exactly what the single launches would have done. */
#include "launch.h"

#include <structmember.h>

enum {
    MIN_LAUNCHES = 4, /* fewer are as quick one by one */
    SEQUENCES = 32,
    VERSIONS = 4, /* of one sequence: buffers that swap on each pass give it a few sets of arguments */
};

typedef struct {
    void *graph, *executable, **nodes;
    Batch batch; /* the arguments that the executable has now */
    uint64_t used;
} Recording;

typedef struct {
    uint64_t key, used;
    Recording versions[VERSIONS];
} Sequence;

typedef struct {
    PyObject_HEAD
    bool overlap; /* every kernel begins by waiting for the one before it */
    bool busy;    /* another thread is submitting */
    uint64_t clock, replayed, updated;
    Sequence sequences[SEQUENCES];
} Replays;

static NodeParams describe(Launch *launch, void **pointers) {
    static uint64_t null;
    for (uint32_t i = 0; i < launch->count + HIDDEN_ARGUMENTS; i++)
        pointers[i] = i < launch->count ? &launch->arguments[i] : &null;
    return (NodeParams){launch->function, {launch->blocks, 1, 1}, {launch->threads, 1, 1},
                        launch->shared_bytes, pointers, NULL};
}

static int launch_each(Batch *batch, void *stream) {
    void *pointers[MAX_ARGUMENTS + HIDDEN_ARGUMENTS];
    FOR_EACH_LAUNCH(launch, batch) {
        describe(launch, pointers);
        int result = driver.cuLaunchKernel(launch->function, launch->blocks, 1, 1, launch->threads,
                                           1, 1, launch->shared_bytes, stream, pointers, NULL);
        if (result) return result;
    }
    return 0;
}

static void discard(Recording *recording) {
    if (recording->executable) driver.cuGraphExecDestroy(recording->executable);
    if (recording->graph) driver.cuGraphDestroy(recording->graph);
    free(recording->nodes);
    free(recording->batch.bytes);
    *recording = (Recording){0};
}

static bool record(Recording *recording, Batch *batch, bool overlap) {
    /* Along this edge a kernel may be started early, and itself waits for the one before. */
    static const Edge programmatic = {.from_port = 1, .type = 1};
    void *pointers[MAX_ARGUMENTS + HIDDEN_ARGUMENTS];
    recording->batch = (Batch){malloc(batch->size), batch->size, batch->size, batch->count};
    void **node = recording->nodes = malloc(batch->count * sizeof(void *));
    if (!node || !recording->batch.bytes || driver.cuGraphCreate(&recording->graph, 0)) return false;
    memcpy(recording->batch.bytes, batch->bytes, batch->size);
    FOR_EACH_LAUNCH(launch, batch) {
        NodeParams params = describe(launch, pointers);
        bool follows = node != recording->nodes, waits = follows && !overlap;
        if (driver.cuGraphAddKernelNode(node, recording->graph, waits ? node - 1 : NULL, waits, &params))
            return false;
        if (follows && overlap &&
            driver.cuGraphAddDependencies_v2(recording->graph, node - 1, node, &programmatic, 1))
            return false;
        node++;
    }
    return !driver.cuGraphInstantiateWithFlags(&recording->executable, recording->graph, 0);
}

static Launch *counterpart(Recording *recording, Batch *batch, Launch *launch) {
    return (Launch *)(recording->batch.bytes + ((char *)launch - batch->bytes));
}

/* How many launches need new arguments; more than there are if the recording is of no use. */
static size_t distance(Recording *recording, Batch *batch) {
    if (recording->batch.size != batch->size) return SIZE_MAX;
    size_t changed = 0;
    FOR_EACH_LAUNCH(launch, batch) {
        Launch *old = counterpart(recording, batch, launch);
        if (old->function != launch->function) return SIZE_MAX;
        changed += memcmp(old, launch, launch_size(launch->count)) != 0;
    }
    return changed;
}

static bool update(Recording *recording, Batch *batch) {
    void *pointers[MAX_ARGUMENTS + HIDDEN_ARGUMENTS], **node = recording->nodes;
    FOR_EACH_LAUNCH(launch, batch) {
        Launch *old = counterpart(recording, batch, launch);
        if (memcmp(old, launch, launch_size(launch->count)) != 0) {
            NodeParams params = describe(launch, pointers);
            if (driver.cuGraphExecKernelNodeSetParams(recording->executable, *node, &params))
                return false;
            memcpy(old, launch, launch_size(launch->count));
        }
        node++;
    }
    return true;
}

/* The entry for this order of kernels. On first sight it is made, and NULL is returned. */
static Sequence *recall(Replays *self, Batch *batch) {
    uint64_t key = batch->count;
    FOR_EACH_LAUNCH(launch, batch) key = (key ^ (uintptr_t)launch->function) * 0x100000001b3 + 1;
    Sequence *oldest = self->sequences;
    for (Sequence *entry = self->sequences; entry < self->sequences + SEQUENCES; entry++) {
        if (entry->used && entry->key == key) {
            entry->used = ++self->clock;
            return entry;
        }
        if (entry->used < oldest->used) oldest = entry;
    }
    for (int i = 0; i < VERSIONS; i++) discard(&oldest->versions[i]);
    oldest->key = key;
    oldest->used = ++self->clock;
    return NULL;
}

/* A recording that has this batch's arguments, or NULL if single launches must do. */
static Recording *prepare(Replays *self, Batch *batch) {
    Sequence *sequence = recall(self, batch);
    if (!sequence) return NULL;
    Recording *nearest = sequence->versions, *oldest = sequence->versions;
    size_t least = SIZE_MAX;
    for (Recording *version = sequence->versions; version < sequence->versions + VERSIONS; version++) {
        size_t changed = distance(version, batch);
        if (changed < least) least = changed, nearest = version;
        if (version->used < oldest->used) oldest = version;
    }
    bool afresh = least == SIZE_MAX || (least && !oldest->used);
    Recording *chosen = afresh ? oldest : nearest;
    if (afresh) discard(chosen);
    else self->updated += least;
    if (!(afresh ? record(chosen, batch, self->overlap && driver.cuGraphAddDependencies_v2) : update(chosen, batch))) {
        discard(chosen);
        return NULL;
    }
    chosen->used = self->clock;
    return chosen;
}

static int replay(Replays *self, Batch *batch, void *stream) {
    int capturing = 0; /* into a graph of the user's, which takes single launches only */
    if (driver.cuStreamIsCapturing(stream, &capturing) || capturing) return launch_each(batch, stream);
    Recording *recording = prepare(self, batch);
    if (!recording) return launch_each(batch, stream);
    self->replayed += batch->count;
    return driver.cuGraphLaunch(recording->executable, stream);
}

int submit(Batch *batch, PyObject *replays, void *stream) {
    Replays *self = (Replays *)replays;
    bool graphed = self && !self->busy && batch->count >= MIN_LAUNCHES;
    int result;
    if (graphed) self->busy = true;
    Py_BEGIN_ALLOW_THREADS
    result = graphed ? replay(self, batch, stream) : launch_each(batch, stream);
    Py_END_ALLOW_THREADS
    if (graphed) self->busy = false;
    return result;
}

static int replays_init(Replays *self, PyObject *args, PyObject *kwargs) {
    int overlap;
    if (!PyArg_ParseTuple(args, "p", &overlap)) return -1;
    self->overlap = overlap;
    return 0;
}

static void replays_dealloc(Replays *self) {
    for (int i = 0; i < SEQUENCES * VERSIONS; i++)
        discard(&self->sequences[i / VERSIONS].versions[i % VERSIONS]);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject ReplaysType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "framefuse.runtime._cuda.Replays",
    .tp_basicsize = sizeof(Replays),
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)replays_init,
    .tp_dealloc = (destructor)replays_dealloc,
    .tp_members = (PyMemberDef[]){
        {"replayed", T_ULONGLONG, offsetof(Replays, replayed), READONLY},
        {"updated", T_ULONGLONG, offsetof(Replays, updated), READONLY},
        {NULL},
    },
};
