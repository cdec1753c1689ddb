from commands import command, tiny_folder, work_offline_in_a_scratch_folder  # noqa: F401
