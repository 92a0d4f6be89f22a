import pytest


@pytest.fixture(scope="session")
def program_file(tmp_path_factory):
    from report_programs import small_program

    (path := tmp_path_factory.mktemp("report") / "layers.mlir").write_text(str(small_program()))
    return path


@pytest.fixture(scope="session")
def kernel_trace(program_file):
    """In rocprofv3's format, with made-up times: the matmul takes 3, 4 and 50 us."""
    rows = [f'"matmul_kernel",{start},{start + ns}' for start, ns in enumerate((3000, 50000, 4000))]
    path = program_file.with_name("1_kernel_trace.csv")
    path.write_text("\n".join(['"Kernel_Name","Start_Timestamp","End_Timestamp"', *rows]))
    return path


@pytest.fixture(scope="session")
def hostile_report(program_file, kernel_trace):
    import opt_fuse
    from opt_fuse.tools.fuse_report.build import build_report
    from opt_fuse.tools.fuse_report.profiles import read_profiles
    from report_programs import with_hostile_names

    program = opt_fuse.parse(with_hostile_names(program_file.read_text()))
    profiles = read_profiles([kernel_trace])
    return build_report(program, "<u>file.mlir", ["mi300x", "mi350x"], "always", "us", profiles)
