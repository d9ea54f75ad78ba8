from glidein.durable import sync_all


def test_many_paths_may_begin_with_a_folder(tmp_path):
    sync_all([tmp_path] * 1000)
