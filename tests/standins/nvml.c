/* A stand-in for libnvidia-ml.so.1, after nvml.h, and for the calls of libcuda.so.1 that list and fill GPUs, after cuda.h.
 *
 * It reads the folder $STANDIN_NVML. `gpus` has the CUDA version and then a GPU per line, with its traits:
 *
 *   lost       it has fallen off the bus            denied     the cgroup of a container or a job keeps it away
 *   hangs      asking for it never returns          cold       no persistence mode: it takes 1.25 s to come up
 *   mig        MIG is on                            unified    it is integrated, and has no memory of its own
 *   reordered  its device file is nvidia7           first      it is the first on the PCI bus
 *   wsl        no process's VRAM, and "unknown error" where a field is not supported
 *   garbled    its name is not UTF-8                secretive  its VRAM may not be read
 *   legacy     it has only the first version of the memory call
 *
 * `processes/<pid>` has "UUID MiB" for each GPU that the process holds. `open/<pid>` exists while NVML is open. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    OK = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, VERSION_MISMATCH = 18, ARGUMENT_VERSION_MISMATCH = 25, UNKNOWN = 999,
};
#define MIB (1ULL << 20)
#define RESERVED (400 * MIB)

typedef unsigned long long Bytes;
typedef struct { char uuid[96], traits[64], name[96]; Bytes mib; int major, minor; } Gpu;
typedef struct { unsigned pid; Bytes used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { Bytes total, free, used; } Memory;
typedef struct { unsigned version; Bytes total, reserved, free, used; } Memory2;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;

static Gpu gpus[16];
static int count, cuda, opened, up[16];

static const char *in_folder(const char *format, int number) {
    static __thread char path[1024];
    int length = snprintf(path, sizeof path, "%s/", getenv("STANDIN_NVML"));
    snprintf(path + length, sizeof path - length, format, number);
    return path;
}

static int has(Gpu *gpu, const char *trait) { return strstr(gpu->traits, trait) != NULL; }
static int unsupported(Gpu *gpu) { return has(gpu, "wsl") ? UNKNOWN : NOT_SUPPORTED; }
static unsigned bus(Gpu *gpu) { return has(gpu, "first") ? 1 : 16 + (gpu - gpus); }

static void load(void) {
    FILE *file = fopen(in_folder("gpus", 0), "r");
    Gpu *gpu = gpus;
    if (fscanf(file, "%d", &cuda) != 1) cuda = 0;
    while (fscanf(file, "%95s %llu %d.%d %63s %95[^\n]", gpu->uuid, &gpu->mib, &gpu->major, &gpu->minor, gpu->traits, gpu->name) == 6) gpu++;
    fclose(file);
    count = gpu - gpus;
}

static unsigned processes(Gpu *gpu, Process *found) {
    char path[300], uuid[96];
    Bytes mib;
    unsigned number = 0;
    DIR *listing = opendir(in_folder("processes", 0));
    for (struct dirent *entry; (entry = readdir(listing));) {
        int pid = atoi(entry->d_name);
        snprintf(path, sizeof path, "/proc/%d/cwd", pid);
        FILE *file = pid && !access(path, F_OK) ? fopen(in_folder("processes/%d", pid), "r") : NULL;
        while (file && fscanf(file, "%95s %llu", uuid, &mib) == 2)
            if (!strcmp(uuid, gpu->uuid)) found[number++] = (Process){pid, mib * MIB, 0, 0};
        if (file) fclose(file);
    }
    closedir(listing);
    return number;
}

static Bytes used(Gpu *gpu) {
    Process found[64];
    Bytes sum = 0;
    for (unsigned at = processes(gpu, found); at--;) sum += found[at].used;
    return sum;
}

int nvmlInitWithFlags(unsigned flags) {
    load();
    if (!cuda) return VERSION_MISMATCH;
    FILE *mark = opened++ ? NULL : fopen(in_folder("open/%d", getpid()), "w");
    if (mark) fclose(mark);
    return OK;
}

int nvmlShutdown(void) {
    if (!opened) return UNINITIALIZED;
    if (!--opened) memset(up, 0, sizeof up), unlink(in_folder("open/%d", getpid()));
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) {
    if (!opened) return UNINITIALIZED;
    if (index >= count) return INVALID_ARGUMENT;
    *gpu = &gpus[index];
    while (has(*gpu, "hangs")) sleep(1);
    if (has(*gpu, "cold") && !up[index]++) usleep(1250000);
    return has(*gpu, "lost") ? GPU_IS_LOST : has(*gpu, "denied") ? NO_PERMISSION : OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu **gpu) {
    for (int index = 0; index < count; index++)
        if (!strcmp(uuid, gpus[index].uuid)) return nvmlDeviceGetHandleByIndex_v2(index, gpu);
    return NOT_FOUND;
}

int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
const char *nvmlErrorString(int code) { return "an error of the stand-in"; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = cuda; return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = cuda; return OK; }
int nvmlDeviceGetCount_v2(unsigned *number) { *number = count; return opened ? OK : UNINITIALIZED; }
int nvmlDeviceGetIndex(Gpu *gpu, unsigned *index) { *index = gpu - gpus; return OK; }
int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) { snprintf(text, size, "%s", gpu->uuid); return OK; }
int nvmlDeviceGetCudaComputeCapability(Gpu *gpu, int *major, int *minor) { *major = gpu->major; *minor = gpu->minor; return OK; }
int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *now, unsigned *next) { *now = *next = 1; return has(gpu, "mig") ? OK : unsupported(gpu); }
int nvmlDeviceGetPciInfo_v3(Gpu *gpu, Pci *pci) { *pci = (Pci){.bus = bus(gpu)}; return OK; }

int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, "%s%s", has(gpu, "garbled") ? "\xf8\x95 " : "", gpu->name);
    return OK;
}

int nvmlDeviceGetMinorNumber(Gpu *gpu, unsigned *minor) {
    *minor = has(gpu, "reordered") ? 7 : gpu - gpus;
    return has(gpu, "wsl") ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *memory) {
    *memory = (Memory){gpu->mib * MIB, gpu->mib * MIB - RESERVED - used(gpu), RESERVED + used(gpu)};
    return has(gpu, "unified") ? NOT_SUPPORTED : has(gpu, "secretive") ? NO_PERMISSION : OK;
}

int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, Memory2 *memory) {
    Memory first;
    int code = nvmlDeviceGetMemoryInfo(gpu, &first);
    *memory = (Memory2){memory->version, first.total, RESERVED, first.free, first.used - RESERVED};
    return has(gpu, "legacy") ? ARGUMENT_VERSION_MISMATCH : code;
}

int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned rates[2]) {
    rates[0] = used(gpu) ? 87 : 0, rates[1] = 0;
    return has(gpu, "mig") ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetTemperature(Gpu *gpu, int sensor, unsigned *degrees) { *degrees = 41; return sensor ? INVALID_ARGUMENT : OK; }

int nvmlDeviceGetTotalEccErrors(Gpu *gpu, int uncorrected, int aggregate, Bytes *errors) {
    *errors = aggregate ? 100 : uncorrected ? 0 : 3;
    return has(gpu, "wsl") || has(gpu, "unified") ? unsupported(gpu) : OK;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Gpu *gpu, unsigned *number, Process *found) {
    *number = 0;
    return has(gpu, "wsl") ? UNKNOWN : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *number, Process *given) {
    Process found[64];
    unsigned room = *number;
    *number = processes(gpu, found);
    if (*number > room) return INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < *number; at++) {
        given[at] = found[at];
        if (has(gpu, "wsl")) given[at].used = -1; /* NVML_VALUE_NOT_AVAILABLE */
    }
    return OK;
}

/* CUDA skips the GPUs that it cannot use, puts the fastest first unless CUDA_DEVICE_ORDER says otherwise, and then
 * keeps those that CUDA_VISIBLE_DEVICES names by number or by UUID. */
enum { CUDA_NO_DEVICE = 100 };
static Gpu *visible[16];
static int visible_count;

static int in_cuda_order(const void *one, const void *other) {
    Gpu *a = *(Gpu **)one, *b = *(Gpu **)other;
    const char *order = getenv("CUDA_DEVICE_ORDER");
    int faster = order && !strcmp(order, "PCI_BUS_ID") ? 0 : (b->major - a->major) * 10 + b->minor - a->minor;
    return faster ? faster : (int)bus(a) - (int)bus(b);
}

int cuInit(unsigned flags) {
    Gpu *usable[16];
    int number = 0;
    load();
    for (Gpu *gpu = gpus; gpu < gpus + count; gpu++)
        if (!has(gpu, "lost") && !has(gpu, "denied") && !has(gpu, "mig")) usable[number++] = gpu;
    qsort(usable, number, sizeof *usable, in_cuda_order);
    char *named = getenv("CUDA_VISIBLE_DEVICES");
    visible_count = named ? 0 : number;
    memcpy(visible, usable, sizeof usable);
    for (char *name = named ? strtok(strdup(named), ",") : NULL; name; name = strtok(NULL, ","))
        for (int at = 0; at < number; at++)
            if (*name == 'G' ? !strcmp(name, usable[at]->uuid) : atoi(name) == at) visible[visible_count++] = usable[at];
    return visible_count ? OK : CUDA_NO_DEVICE;
}

int cuDevicePrimaryCtxRetain(void **context, int device) { return OK; }
int cuCtxSetCurrent(void *context) { return OK; }

int cuMemAlloc_v2(Bytes *address, size_t size) {
    FILE *file = fopen(in_folder("processes/%d", getpid()), "w");
    fprintf(file, "%s %llu\n", visible[0]->uuid, size / MIB);
    return fclose(file);
}

int cuDeviceGetCount(int *number) { *number = visible_count; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }

int cuDeviceGetUuid(unsigned char *bytes, int device) {
    for (const char *text = visible[device]->uuid + 4; *text; text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", bytes++);
    }
    return OK;
}
