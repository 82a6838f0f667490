/* A stand-in for libnvidia-ml.so.1, with the calls that the agent makes. It reads the folder $STANDIN_NVML:
 * `cards` has the CUDA version and then a card per line; `processes/<pid>` has "UUID MiB" per card that it holds. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, VERSION_MISMATCH = 18 };
#define MIB (1ULL << 20)
#define RESERVED (400 * MIB)

typedef struct { char uuid[96], fault[16], name[96]; unsigned long long mib; int major, minor; } Card;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;

static Card cards[16];
static int count, cuda;

static FILE *open_in(const char *folder, const char *name) {
    char path[1024];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "r");
}

static int has(Card *card, const char *fault) { return !strcmp(card->fault, fault); }

static unsigned processes(Card *card, Process *found) {
    char folder[900], path[300], uuid[96];
    unsigned long long mib;
    unsigned number = 0;
    snprintf(folder, sizeof folder, "%s/processes", getenv("STANDIN_NVML"));
    DIR *listing = opendir(folder);
    for (struct dirent *entry; (entry = readdir(listing));) {
        snprintf(path, sizeof path, "/proc/%s/cwd", entry->d_name);
        FILE *file = atoi(entry->d_name) && !access(path, F_OK) ? open_in(folder, entry->d_name) : NULL;
        while (file && fscanf(file, "%95s %llu", uuid, &mib) == 2)
            if (!strcmp(uuid, card->uuid)) found[number++] = (Process){atoi(entry->d_name), mib * MIB, 0, 0};
        if (file) fclose(file);
    }
    closedir(listing);
    return number;
}

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = open_in(getenv("STANDIN_NVML"), "cards");
    Card *card = cards;
    if (fscanf(file, "%d", &cuda) != 1) cuda = 0;
    while (fscanf(file, "%95s %llu %d.%d %15s %95[^\n]", card->uuid, &card->mib, &card->major, &card->minor, card->fault, card->name) == 6) card++;
    fclose(file);
    count = card - cards;
    return cuda ? OK : VERSION_MISMATCH;
}

int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "an error of the stand-in"; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = cuda; return OK; }
int nvmlDeviceGetCount_v2(unsigned *number) { *number = count; return OK; }
int nvmlDeviceGetUUID(Card *card, char *text, unsigned size) { snprintf(text, size, "%s", card->uuid); return OK; }
int nvmlDeviceGetName(Card *card, char *text, unsigned size) { snprintf(text, size, "%s", card->name); return OK; }
int nvmlDeviceGetCudaComputeCapability(Card *card, int *major, int *minor) { *major = card->major; *minor = card->minor; return OK; }
int nvmlDeviceGetMinorNumber(Card *card, unsigned *minor) { *minor = has(card, "reordered") ? 7 : card - cards; return OK; }
int nvmlDeviceGetMigMode(Card *card, unsigned *now, unsigned *next) { *now = *next = 1; return has(card, "mig") ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetMemoryInfo(Card *card, void *memory) { return NOT_SUPPORTED; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Card *card, unsigned *number, Process *found) { *number = 0; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card) {
    *card = &cards[index];
    while (has(*card, "hangs")) sleep(1);
    return has(*card, "lost") ? GPU_IS_LOST : OK;
}

int nvmlDeviceGetMemoryInfo_v2(Card *card, Memory *memory) {
    Process found[64];
    if (has(card, "unified")) return NOT_SUPPORTED;
    memory->total = card->mib * MIB, memory->reserved = RESERVED, memory->used = 0;
    for (unsigned at = processes(card, found); at--;) memory->used += found[at].used;
    memory->free = memory->total - RESERVED - memory->used;
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Card *card, unsigned *number, Process *given) {
    Process found[64];
    unsigned room = *number;
    *number = processes(card, found);
    if (*number > room) return INSUFFICIENT_SIZE;
    memcpy(given, found, *number * sizeof *found);
    return OK;
}
