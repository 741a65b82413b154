"""Selects what a child inherits of its caller's environment."""

import os
import re
import sys
from collections.abc import Iterable
from fnmatch import translate
from typing import Any

from osorch.contracts.errors import InvalidRequest
from osorch.rules.redaction import is_secret_variable

EXTRA_VARIABLE = "OSORCH_VARIABLES"
"""More names or globs to pass on, separated by commas."""

_ALLOWED = {
    "system": "PATH LANG LANGUAGE LC_* TZ TZDIR SOURCE_DATE_EPOCH XDG_DATA_DIRS FONTCONFIG_* "
    "LD_LIBRARY_PATH LD_PRELOAD DYLD_LIBRARY_PATH DYLD_FALLBACK_LIBRARY_PATH "
    "SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE",
    "python": "PYTHONPATH PYTHONHOME PYTHONHASHSEED PYTHONUTF8 PYTHONIOENCODING PYTHONWARNINGS "
    "PYTHONNOUSERSITE PYTHONUSERBASE PYTHONOPTIMIZE PYTHONTZPATH VIRTUAL_ENV PYENV_ROOT "
    "PYENV_VERSION JUPYTER_PATH MATPLOTLIBRC",
    "environments": "CONDA_* MAMBA_* PIXI_* MODULEPATH MODULESHOME LOADEDMODULES _LMFILES_ LMOD_* "
    "EBROOT* EBVERSION* SPACK_ROOT SPACK_ENV",
    "languages": "R_* RETICULATE_PYTHON JULIA_* JAVA_HOME CLASSPATH PERL5LIB NODE_PATH CMDSTAN "
    "OCTAVE_* TEXMF* TEXINPUTS",
    "compilers": "CC CXX CPP FC F77 F90 AR LD CFLAGS CXXFLAGS CPPFLAGS FFLAGS FCFLAGS LDFLAGS "
    "CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH "
    "SDKROOT",
    "devices": "CUDA_* CUDNN_* CUBLAS_* NVIDIA_* NCCL_* ROCM_* ROCR_* HIP_* OCL_ICD_*",
    "numerics": "OPENBLAS_* MKL_* MKLROOT OMP_* KMP_* GOMP_* BLIS_* VECLIB_* NUMEXPR_* NUMBA_* "
    "NPY_* POLARS_* XLA_* JAX_* TF_CPP_* TF_ENABLE_* TF_DETERMINISTIC_OPS TORCH_* PYTORCH_* "
    "KERAS_BACKEND PYTENSOR_FLAGS TOKENIZERS_PARALLELISM",
    "data": "GDAL_DATA GDAL_DRIVER_PATH PROJ_DATA PROJ_LIB PROJ_NETWORK GEOTIFF_CSV ESMFMKFILE "
    "UDUNITS2_XML_PATH ECCODES_* HDF5_* NLTK_DATA FSLDIR FSLOUTPUTTYPE FREESURFER_HOME",
}
_RESERVED_PREFIXES = ("OSORCH_", "JPY_", "JUPYTERHUB_")


def capture_environment(extra_patterns: Iterable[str] = ()) -> dict[str, Any]:
    """Return this process as the JSON form of a `CallerEnvironment`."""
    requested = [*extra_patterns, *os.environ.get(EXTRA_VARIABLE, "").replace(",", " ").split()]
    patterns = [*" ".join(_ALLOWED.values()).split(), *requested]
    allowed = re.compile("|".join(map(translate, patterns)))
    variables = {}
    for name, value in os.environ.items():
        if not allowed.match(name):
            continue
        if not (is_secret_variable(name, value) or name.startswith(_RESERVED_PREFIXES)):
            variables[name] = value
        elif name in requested:
            raise InvalidRequest(
                f"{name} looks like a secret, and a child's variables are recorded. "
                f"Remove it from `variables` and {EXTRA_VARIABLE}."
            )
    return {
        "python": sys.executable,
        "directory": os.getcwd(),
        "sys_path": [os.path.abspath(entry) for entry in sys.path],
        "variables": variables,
    }
