"""Most of a test's time goes to numba's compiler. Importing this makes it quicker, in this process only.

The LLVM IR is optimised as it is for a user, since polyacc reads some of it, and kernels are not affected at all.
"""

import gc
from unittest import mock

from numba.core import config, registry

gc.set_threshold(50_000)

# numba fixes the effort for machine code when it first makes its target, and looks up that for the IR each time.
with mock.patch.object(config, "OPT", type(config.OPT)(0)):
    _ = registry.cpu_target.target_context
