/* Stands in for pyxis: it takes --container-image, and only tells the job what it was given. */
#include <slurm/spank.h>
#include <string.h>

SPANK_PLUGIN(pyxis, 1)

static char *image;

static int take(int value, const char *text, int remote) { image = strdup(text); return 0; }

struct spank_option spank_options[] = {{"container-image", "IMAGE", "the image", 1, 0, take}, SPANK_OPTIONS_TABLE_END};

int slurm_spank_task_init(spank_t spank, int count, char **words) {
    return image ? spank_setenv(spank, "STANDIN_IMAGE", image, 1) : 0;
}
