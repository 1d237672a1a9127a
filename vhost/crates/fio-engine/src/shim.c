/* All that knows the layout of fio's structures. It passes plain values to lib.rs. */

#include "config-host.h"

#include "fio.h"
#include "optgroup.h"

/* These mirror lib.rs. */
struct job;
enum op { OP_READ, OP_WRITE, OP_DURABLE_WRITE, OP_TRIM, OP_SYNC };
struct file_options {
    const char *config, *bdev;
    unsigned jobs;
    bool no_huge, writes, force;
};
struct geometry {
    uint64_t size_bytes, block_bytes;
};
bool penstock_measure(const struct file_options *, struct geometry *);
struct job *penstock_job_new(unsigned depth);
int penstock_job_open(struct job *, const struct file_options *);
void *penstock_job_allocate(struct job *, size_t bytes);
void penstock_job_queue(struct job *, unsigned file, enum op, uint64_t offset, void *data,
                        uint64_t bytes, struct io_u *);
unsigned penstock_job_wait(struct job *, unsigned min, unsigned max, const struct timespec *);
struct io_u *penstock_job_event(struct job *, unsigned number, int *error);
void penstock_job_free(struct job *);

struct options {
    void *pad; /* fio takes an offset of zero for "no such field". */
    char *config;
    unsigned no_huge, force;
};

#define OPTION(text, kind, field, explanation)                                                     \
    {                                                                                              \
        .name = text, .lname = text, .type = kind, .off1 = offsetof(struct options, field),        \
        .help = explanation, .category = FIO_OPT_C_ENGINE, .group = FIO_OPT_G_INVALID,             \
    }

static struct fio_option options[] = {
    OPTION("penstock_config", FIO_OPT_STR_STORE, config, "JSON configuration that makes the bdevs"),
    OPTION("penstock_no_huge", FIO_OPT_BOOL, no_huge, "Use ordinary memory, not hugepages"),
    OPTION("penstock_force", FIO_OPT_BOOL, force, "Write to a bdev that holds known data"),
    {.name = NULL},
};

/* For a cause that is already printed. */
static int refuse(struct thread_data *td)
{
    td_verror(td, EINVAL, "penstock");
    return 1;
}

#define REFUSE(td, ...) (log_err("penstock: " __VA_ARGS__), refuse(td))

static struct file_options file_options_of(struct thread_data *td, struct fio_file *file)
{
    const struct options *own = td->eo;
    bool writes = (td_write(td) || td_trim(td) || td->o.trim_percentage) && !td->o.verify_only;
    return (struct file_options){
        own->config, file->file_name, thread_number, own->no_huge, writes, own->force,
    };
}

static int check_job(struct thread_data *td)
{
    const struct options *own = td->eo;
    if (!td->o.use_thread)
        return REFUSE(td, "jobs share the bdevs, so they must be threads; add thread=1\n");
    if (td->o.io_submit_mode == IO_MODE_OFFLOAD)
        return REFUSE(td, "a job polls its own queues; remove io_submit_mode=offload\n");
    if (!own->config)
        return REFUSE(td, "no configuration is given; add penstock_config=FILE\n");
    return 0;
}

static int check_blocks(struct thread_data *td, const char *bdev, unsigned long long block)
{
    const struct thread_options *o = &td->o;
    const bool used[DDIR_RWDIR_CNT] = {td_read(td), td_write(td), td_trim(td)};
    for (int ddir = 0; ddir < DDIR_RWDIR_CNT; ddir++) {
        const struct {
            const char *name;
            unsigned long long bytes;
        } sizes[] = {
            {"bs", o->min_bs[ddir]},     {"bs", o->max_bs[ddir]},
            {"blockalign", o->ba[ddir]}, {"offset", o->start_offset},
            {"offset_increment", o->offset_increment},
        };
        for (size_t n = 0; used[ddir] && n < sizeof(sizes) / sizeof(*sizes); n++)
            if (sizes[n].bytes % block)
                return REFUSE(td, "%s has blocks of %llu bytes, and %s=%llu is not whole blocks; "
                                  "use a multiple of %llu\n",
                              bdev, block, sizes[n].name, sizes[n].bytes, block);
    }
    return 0;
}

/* Runs on fio's main thread, or with create_serialize=0 on the job's, after start(). */
static int setup(struct thread_data *td)
{
    struct fio_file *file;
    unsigned number;
    if (check_job(td))
        return 1;
    for_each_file(td, file, number) {
        struct file_options file_options = file_options_of(td, file);
        struct geometry geometry;
        if (!penstock_measure(&file_options, &geometry))
            return refuse(td);
        if (check_blocks(td, file->file_name, geometry.block_bytes))
            return 1;
        file->filetype = FIO_TYPE_BLOCK;
        file->real_file_size = geometry.size_bytes;
        fio_file_set_size_known(file);
    }
    return 0;
}

static int open_file(struct thread_data *td, struct fio_file *file)
{
    struct file_options file_options = file_options_of(td, file);
    int number = td->io_ops_data ? penstock_job_open(td->io_ops_data, &file_options) : 0;
    file->engine_pos = number;
    return number < 0 ? refuse(td) : 0;
}

/* The bdevs are opened before the buffers are made, which depend on them. */
static int start(struct thread_data *td)
{
    struct fio_file *file;
    unsigned number;
    if (check_job(td))
        return 1;
    td->io_ops_data = penstock_job_new(td->o.iodepth);
    if (!td->io_ops_data)
        return refuse(td);
    for_each_file(td, file, number)
        if (open_file(td, file))
            return 1;
    return 0;
}

static void cleanup(struct thread_data *td)
{
    if (td->io_ops_data)
        penstock_job_free(td->io_ops_data);
}

/* A bdev stays open until the job ends, has no cache, and is no file to unlink. */
static int leave_file(struct thread_data *td fio_unused, struct fio_file *file fio_unused)
{
    return 0;
}

static int allocate(struct thread_data *td, size_t bytes)
{
    td->orig_buffer = penstock_job_allocate(td->io_ops_data, bytes);
    return !td->orig_buffer;
}

/* After an error fio calls this with requests in flight, so the job frees the memory itself. */
static void keep_memory(struct thread_data *td fio_unused) {}

static enum fio_q_status queue(struct thread_data *td, struct io_u *io_u)
{
    enum op op;
    fio_ro_check(td, io_u);
    if (io_u->ddir == DDIR_READ)
        op = OP_READ;
    else if (io_u->ddir == DDIR_WRITE)
        op = td->o.sync_io ? OP_DURABLE_WRITE : OP_WRITE;
    else if (io_u->ddir == DDIR_TRIM)
        op = OP_TRIM;
    else if (ddir_sync(io_u->ddir))
        op = OP_SYNC;
    else {
        io_u->error = EINVAL;
        return FIO_Q_COMPLETED;
    }
    penstock_job_queue(td->io_ops_data, io_u->file->engine_pos, op, io_u->offset, io_u->xfer_buf,
                       io_u->xfer_buflen, io_u);
    return FIO_Q_QUEUED;
}

static int getevents(struct thread_data *td, unsigned min, unsigned max, const struct timespec *t)
{
    return penstock_job_wait(td->io_ops_data, min, max, t);
}

static struct io_u *event(struct thread_data *td, int number)
{
    int error;
    struct io_u *io_u = penstock_job_event(td->io_ops_data, number, &error);
    io_u->error = error;
    return io_u;
}

static struct ioengine_ops engine = {
    .name = "penstock",
    .version = FIO_IOOPS_VERSION,
    .flags = FIO_DISKLESSIO | FIO_NOEXTEND | FIO_NODISKUTIL | FIO_MEMALIGN,
    .setup = setup,
    .init = start,
    .cleanup = cleanup,
    .open_file = open_file,
    .close_file = leave_file,
    .invalidate = leave_file,
    .unlink_file = leave_file,
    .iomem_alloc = allocate,
    .iomem_free = keep_memory,
    .queue = queue,
    .getevents = getevents,
    .event = event,
    .options = options,
    .option_struct_size = sizeof(struct options),
};

/* fio changes its structures between releases without changing FIO_IOOPS_VERSION. */
struct ioengine_ops *penstock_shim_engine(void)
{
    if (strcmp(fio_version_string, FIO_VERSION) == 0)
        return &engine;
    log_err("penstock: this engine is built for %s, not %s; build it again with FIO_SRC set to "
            "that fio's source\n",
            FIO_VERSION, fio_version_string);
    exit(1);
}
