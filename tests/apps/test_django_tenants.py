import pytest

from tests.support.threads import on_threads

pytestmark = pytest.mark.apps

TENANTS = ["ash", "birch"]


# With TENANT_LIMIT_SET_CALLS, django-tenants trusts the session to keep its search_path.
@pytest.mark.parametrize(("connections", "limit_set_calls"), [(1, False), (2, True)])
def test_no_tenant_sees_the_rows_of_another(project, db, connections, limit_set_calls):
    project.env |= {"POOL_SIZE": str(connections), "LIMIT_SET_CALLS": str(limit_set_calls)}
    project.use_settings("tenants_settings")
    project.django("makemigrations", "customers")
    project.django("migrate_schemas", "--shared")
    project.shell(f"from customers.models import sign_up\nfor name in {TENANTS}: sign_up(name)")

    def visit(thread):
        tenant = TENANTS[thread % 2]
        for number in range(20):
            name = f"{tenant}-{thread}-{number}"
            status, seen = fetch(f"/{name}", "POST", host=f"{tenant}.test")
            assert status == 200
            assert name in seen.split()
            assert {each.partition("-")[0] for each in seen.split()} == {tenant}

    with project.serving("django.core.wsgi:get_wsgi_application()") as fetch:
        on_threads(8, visit)
        assert 1 <= len(db.sessions()) <= connections
    for tenant in TENANTS:
        assert (
            db.query(f"select split_part(name, '-', 1) from {tenant}.auth_group") == [tenant] * 80
        )
