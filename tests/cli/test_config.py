"""`kt config`."""


def test_settings_are_saved_listed_and_unset(alone):
    assert alone("config", "set", "username", "Ada_L").stdout == "username: ada-l\n"
    assert "secret" not in alone("config", "set", "token", "secret").stdout
    assert alone("config", "get", "username").stdout == "ada-l\n"
    assert "overrides" in alone.using(KT_USERNAME="bob")("config", "unset", "username").stderr
    listed = {row["key"]: row["value"] for row in alone.json("config", "list")}
    assert (listed["username"], listed["token"]) == (None, "<hidden>")
    assert "did you mean 'namespace'" in alone.refuses("config", "set", "namspace", "x")
