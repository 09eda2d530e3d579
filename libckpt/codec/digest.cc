#include "codec/digest.h"

#include <xxhash.h>
#ifdef CKPT_XXH_DISPATCH
#include <xxh_x86dispatch.h>  // Redirects XXH3_128bits to the widest vectors that this CPU has.
#endif

namespace ckpt {

Digest compute_digest(const void* data, size_t size) {
  const XXH128_hash_t hash = XXH3_128bits(data, size);
  return {hash.low64, hash.high64};
}

}  // namespace ckpt
