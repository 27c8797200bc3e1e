// What can be reduced, and how: the same for Multicast as for the collectives.
#pragma once

#include <multipeer/collective/element.cuh>

namespace multipeer {

using collective::BFloat16;
using collective::Half;
using collective::Op;

namespace detail {

using collective::detail::bit_cast;
using collective::detail::Total;

}  // namespace detail
}  // namespace multipeer
