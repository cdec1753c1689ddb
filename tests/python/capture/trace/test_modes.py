from concurrent.futures import ThreadPoolExecutor

from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from stretto.capture.trace.flops import FlopMeter


def test_modes_that_overlap_on_two_threads_leave_no_flag_set():
    first, second = FlopMeter(), FlopMeter()
    with ThreadPoolExecutor(1) as other:
        with first:
            other.submit(second.__enter__).result()
            with FlopMeter():
                pass
            assert is_in_torch_dispatch_mode()
        other.submit(second.__exit__, None, None, None).result()
    assert not is_in_torch_dispatch_mode() and not is_in_torch_dispatch_mode(include_infra_modes=False)
