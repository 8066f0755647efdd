# The `compiler` group, and then the compiler's tests on OpenCL and Vulkan that it leaves out.
. tests/groups/compiler.sh
compiler_tests -m 'not newer_pocl and not deep' -k "not ($quick)"
newer_pocl=$(need_newer_pocl)
OCL_ICD_VENDORS=$newer_pocl/etc/OpenCL/vendors/pocl.icd compiler_tests -m newer_pocl
(use_vulkan && PACKRT_TEST_GPU=vulkan compiler_tests -m 'not newer_pocl and not deep' -k vulkan)
