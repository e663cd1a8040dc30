import pytest

from tests.support.threads import on_threads

pytestmark = pytest.mark.apps


def test_a_new_site_migrates_and_serves_the_page_that_was_published(project):
    project.python("-m", "wagtail.bin.wagtail", "start", "mysite", ".")
    project.use_settings("wagtail_settings")
    project.django("migrate")
    project.python("wagtail_publish.py")

    with project.serving("mysite.wsgi") as fetch:
        for status, page in on_threads(8, lambda _: fetch("/otters/")):
            assert status == 200
            assert "Otters of the north" in page
        assert fetch("/badgers/")[0] == 404
        assert "Otters of the north" in fetch("/search/?query=north")[1]
