/* Copies between arrays whose rows lie apart. */
#include "copy.h"

#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <immintrin.h>
#endif

static char *target_of(const tw_rows *rows, size_t row) {
    return rows->to + (ptrdiff_t)row * rows->to_stride;
}

static const char *source_of(const tw_rows *rows, size_t row) {
    return rows->from + (ptrdiff_t)row * rows->from_stride;
}

void tw_copy_rows(tw_rows rows) {
    for (size_t row = 0; row < rows.count; row++)
        memcpy(target_of(&rows, row), source_of(&rows, row), rows.bytes);
}

#ifdef __SSE2__

#define LINE_BYTES 64
#define PAGE_BYTES 4096
/* Copying a few rows at once, while fetching the next few, keeps enough reads in flight. */
#define GROUP 4

static size_t bytes_before_line(const char *at) { return -(uintptr_t)at % LINE_BYTES; }

typedef struct {
    char *to[GROUP];
    const char *from[GROUP];
    size_t bytes;
    uintptr_t ahead;
} Lines;

static inline void fetch_ahead(const Lines *lines, size_t row, size_t at) {
    _mm_prefetch((const char *)((uintptr_t)lines->from[row] + at + lines->ahead), _MM_HINT_T0);
}

static void stream_lines(Lines lines) {
    for (size_t at = 0; at < lines.bytes; at += LINE_BYTES)
        for (size_t i = 0; i < GROUP; i++) {
            fetch_ahead(&lines, i, at);
            for (size_t n = at; n < at + LINE_BYTES; n += sizeof(__m128i))
                _mm_stream_si128((void *)(lines.to[i] + n),
                                 _mm_loadu_si128((const void *)(lines.from[i] + n)));
        }
}

/* With one store for each line, more lines are in flight. */
__attribute__((target("avx512f"))) static void stream_whole_lines(Lines lines) {
    for (size_t at = 0; at < lines.bytes; at += LINE_BYTES)
        for (size_t i = 0; i < GROUP; i++) {
            fetch_ahead(&lines, i, at);
            _mm512_stream_si512((void *)(lines.to[i] + at), _mm512_loadu_si512(lines.from[i] + at));
        }
}

static void stream_group(const tw_rows *rows, size_t first) {
    Lines lines = {.bytes = rows->bytes, .ahead = GROUP * (uintptr_t)rows->from_stride};
    size_t rest[GROUP];
    for (size_t i = 0; i < GROUP; i++) {
        char *to = target_of(rows, first + i);
        const char *from = source_of(rows, first + i);
        size_t head = bytes_before_line(to);
        if (head) memcpy(to, from, head);
        lines.to[i] = to + head, lines.from[i] = from + head, rest[i] = rows->bytes - head;
        if (lines.bytes > rest[i]) lines.bytes = rest[i];
    }
    size_t body = lines.bytes -= lines.bytes % LINE_BYTES;
    (__builtin_cpu_supports("avx512f") ? stream_whole_lines : stream_lines)(lines);
    for (size_t i = 0; i < GROUP; i++)
        if (rest[i] > body) memcpy(lines.to[i] + body, lines.from[i] + body, rest[i] - body);
}

/* Its pages stand for rows. */
static void stream_long_row(char *to, const char *from, size_t bytes) {
    size_t head = bytes_before_line(to), pages = (bytes - head) / PAGE_BYTES;
    size_t end = head + pages * PAGE_BYTES;
    memcpy(to, from, head);
    tw_stream_rows((tw_rows){to + head, from + head, PAGE_BYTES, PAGE_BYTES, pages, PAGE_BYTES});
    memcpy(to + end, from + end, bytes - end);
}

void tw_stream_rows(tw_rows rows) {
    size_t row = 0;
    for (; rows.bytes >= 4 * GROUP * PAGE_BYTES && row < rows.count; row++)
        stream_long_row(target_of(&rows, row), source_of(&rows, row), rows.bytes);
    for (; rows.bytes >= 4 * LINE_BYTES && row + GROUP <= rows.count; row += GROUP)
        stream_group(&rows, row);
    for (; row < rows.count; row++) memcpy(target_of(&rows, row), source_of(&rows, row), rows.bytes);
}

void tw_end_streaming(void) { _mm_sfence(); }

#else

void tw_stream_rows(tw_rows rows) { tw_copy_rows(rows); }
void tw_end_streaming(void) {}

#endif
