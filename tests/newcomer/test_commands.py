from tests.newcomer.commands import LEFT_OUT, commands_by_page, why_left_out


def test_every_recipe_is_run_whole():
    recipes = commands_by_page()["recipes"]
    assert recipes and not any(map(why_left_out, recipes))
    assert all(command.startswith(("ds-toolkit ", "pip install 'ds_toolkit[")) for command in recipes)


def test_each_rule_leaves_out_some_command():
    commands = "\n".join(command for page in commands_by_page().values() for command in page)
    assert [part for part in LEFT_OUT if part not in commands] == []
