import pytest

pytestmark = pytest.mark.apps


def test_the_backup_is_from_pg_dump_and_restores_tables_with_and_without_a_model(project, db):
    project.use_settings("backup_settings")
    project.django("migrate")
    project.shell("from django.contrib.auth.models import Group; Group.objects.create(name='kept')")
    db.query("insert into items values (1), (2)")

    project.django("dbbackup")
    [backup] = project.folder.glob("backups/*.psql.bin")
    assert backup.read_bytes().startswith(b"PGDMP")

    db.query("drop table items; update auth_group set name = 'spoiled'")
    project.django("dbrestore", "--noinput")
    assert db.items() == [1, 2]
    assert db.query("select name from auth_group") == ["kept"]
