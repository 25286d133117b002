#ifndef TW_COPY_H
#define TW_COPY_H

#include <stddef.h>

/* As memcpy. One core cannot fill a memory bus, so a large copy is shared with a few helper
 * threads, which end soon after the last such copy. */
void tw_copy(char *to, const char *from, size_t bytes);

typedef struct {
    char *to;
    const char *from;
    ptrdiff_t to_stride, from_stride;
    size_t count, bytes;
} tw_rows;

void tw_copy_rows(tw_rows rows);

/* The same, but past the cache where the processor can, which saves reading the target first. It is
 * for the parts of a copy that is larger than the cache. `tw_end_streaming` must follow the last. */
void tw_stream_rows(tw_rows rows);
void tw_end_streaming(void);

#endif
