/*
 * A valgrind tool that counts each thread's reads and writes of each cache line.
 *
 * It records while the file $CACHE_LINES.on exists. Once that is gone it writes $CACHE_LINES, with
 * a row for each line and thread: address, thread id, reads, writes, and the function that made the
 * last write, or else the last read. The program keeps its own malloc, and so its own layout.
 */
#include "pub_tool_basics.h"
#include "pub_tool_debuginfo.h"
#include "pub_tool_libcassert.h"
#include "pub_tool_libcfile.h"
#include "pub_tool_libcprint.h"
#include "pub_tool_libcproc.h"
#include "pub_tool_machine.h"
#include "pub_tool_tooliface.h"
#include "pub_tool_vki.h"

#define LINE_BYTES 64
#define SLOTS (1 << 20)
#define THREADS 4096

static struct use {
    Addr line, code;
    ULong reads, writes;
    Int thread;
} uses[SLOTS];
static UInt use_count;
/* Valgrind's number, which is reused, so that threads that come and go do not fill the table. */
static Int thread;
static Int kernel_ids[THREADS];
static Bool is_recording;
static HChar result_path[VKI_PATH_MAX], flag_path[VKI_PATH_MAX], draft_path[VKI_PATH_MAX];

static void note(Addr address, UWord bytes, UWord is_write, Addr code)
{
    if (!is_recording)
        return;
    for (Addr line = address & -LINE_BYTES; line < address + bytes; line += LINE_BYTES) {
        UInt slot = ((line + thread) * 0x9e3779b97f4a7c15ULL >> 32) % SLOTS;

        while (uses[slot].thread && (uses[slot].line != line || uses[slot].thread != thread))
            slot = (slot + 1) % SLOTS;
        struct use *use = &uses[slot];
        use_count += !use->thread;
        tl_assert(use_count < SLOTS / 2);
        use->line = line;
        use->thread = thread;
        use->reads += !is_write;
        use->writes += is_write;
        if (is_write || !use->writes)
            use->code = code;
    }
}

static void write_result(void)
{
    VgFile *file = VG_(fopen)(draft_path, VKI_O_CREAT | VKI_O_TRUNC | VKI_O_WRONLY, 0600);

    tl_assert(file);
    for (struct use *use = uses; use < uses + SLOTS; use++) {
        const HChar *function;

        if (!use->thread)
            continue;
        if (!VG_(get_fnname)(VG_(current_DiEpoch)(), use->code, &function))
            function = "?";
        VG_(fprintf)(file, "%lu %d %llu %llu %s\n", use->line, kernel_ids[use->thread],
                     use->reads, use->writes, function);
        *use = (struct use){0};
    }
    use_count = 0;
    VG_(fclose)(file);
    VG_(rename)(draft_path, result_path);
}

/* Valgrind runs one thread at a time, and calls this each time that one goes on. */
static void resume(ThreadId id, ULong blocks)
{
    struct vg_stat status;
    Bool is_wanted = !sr_isError(VG_(stat)(flag_path, &status));

    if (is_recording && !is_wanted)
        write_result();
    is_recording = is_wanted;
    tl_assert(id < THREADS);
    thread = id;
    kernel_ids[id] = VG_(gettid)();
}

static void add_note(IRSB *block, IRExpr *address, Int bytes, Bool is_write, Addr code,
                     IRExpr *guard)
{
    IRExpr **args = mkIRExprVec_4(address, mkIRExpr_HWord(bytes), mkIRExpr_HWord(is_write),
                                  mkIRExpr_HWord(code));
    IRDirty *call = unsafeIRDirty_0_N(0, "note", VG_(fnptr_to_fnentry)(note), args);

    if (guard)
        call->guard = guard;
    addStmtToIRSB(block, IRStmt_Dirty(call));
}

static IRSB *instrument(VgCallbackClosure *closure, IRSB *in, const VexGuestLayout *layout,
                        const VexGuestExtents *extents, const VexArchInfo *host, IRType guest_word,
                        IRType host_word)
{
    IRSB *out = deepCopyIRSBExceptStmts(in);
    Addr code = 0;

#define BYTES(value) sizeofIRType(typeOfIRExpr(in->tyenv, value))
    for (Int index = 0; index < in->stmts_used; index++) {
        IRStmt *it = in->stmts[index];

        if (it->tag == Ist_IMark) {
            code = it->Ist.IMark.addr;
        } else if (it->tag == Ist_WrTmp && it->Ist.WrTmp.data->tag == Iex_Load) {
            IRExpr *load = it->Ist.WrTmp.data;
            add_note(out, load->Iex.Load.addr, BYTES(load), False, code, NULL);
        } else if (it->tag == Ist_Store) {
            add_note(out, it->Ist.Store.addr, BYTES(it->Ist.Store.data), True, code, NULL);
        } else if (it->tag == Ist_LoadG) {
            IRLoadG *load = it->Ist.LoadG.details;
            add_note(out, load->addr, 1, False, code, load->guard);
        } else if (it->tag == Ist_StoreG) {
            IRStoreG *store = it->Ist.StoreG.details;
            add_note(out, store->addr, BYTES(store->data), True, code, store->guard);
        } else if (it->tag == Ist_CAS) {
            add_note(out, it->Ist.CAS.details->addr, 1, True, code, NULL);
        } else if (it->tag == Ist_LLSC) {
            add_note(out, it->Ist.LLSC.addr, 1, it->Ist.LLSC.storedata != NULL, code, NULL);
        }
        addStmtToIRSB(out, it);
    }
    return out;
}

static void start(void)
{
    const HChar *path = VG_(getenv)("CACHE_LINES");

    tl_assert(path);
    VG_(snprintf)(result_path, sizeof(result_path), "%s", path);
    VG_(snprintf)(flag_path, sizeof(flag_path), "%s.on", path);
    VG_(snprintf)(draft_path, sizeof(draft_path), "%s.draft", path);
}

static void end(Int status)
{
}

static void describe(void)
{
    VG_(details_name)("lines");
    VG_(details_description)("the cache lines that each thread uses");
    VG_(details_copyright_author)("Part of Penstock.");
    VG_(details_bug_reports_to)("Penstock");
    VG_(basic_tool_funcs)(start, instrument, end);
    VG_(track_start_client_code)(resume);
}

VG_DETERMINE_INTERFACE_VERSION(describe)
