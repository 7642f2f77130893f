"""Rosters as spreadsheets save them, and names as files carry them."""

import pytest

from kernelbook._course.names import Student, whose
from kernelbook._course.roster import read_roster

CLEAN = [Student("1007", "Élève Un", "un@example.edu"), Student("42", "Pupil O'Two", "p2@example.edu")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("id,name,email\n,  Points Possible,\n1007,Élève Un,un@example.edu\n42,Pupil O'Two,p2@example.edu", "utf-8"),
        ("sep=;\r\nAutumn;;\r\n;;\r\nE-mail;Student ID;Full Name\r\nun@example.edu;1007,0;Élève Un\r\n;;\r\n"
         "p2@example.edu;42,0;Pupil O'Two\r\n", "cp1252"),
        ("Surname\tFirst name\tID number\tEmail address\tGroup\nUn\tÉlève\t1,007\tun@example.edu\tA\n"
         "O'Two\tPupil\t42\tp2@example.edu\n", "utf-16"),
        (',ID,Name,Email,\n,"=""1007""", Élève\u00a0 Un ,un@example.edu,\n,\'42,"Pupil O\'Two",p2@example.edu,\n'
         ",42,Pupil O'Two,p2@example.edu", "utf-8-sig"),
    ],
)  # fmt: skip
def test_a_saved_roster_reads_like_a_clean_one(text, encoding, tmp_path):
    (tmp_path / "roster.csv").write_bytes(text.encode(encoding))
    assert read_roster(tmp_path / "roster.csv") == CLEAN


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1007,Élève Un", "no header row"),
        ("id,name\n", "no students"),
        ("id,name\n1.23457E+11,A", "row 2: the id 1.23457E.11 has lost digits"),
        ("id,name\n7,A\n007,B", "row 3: B 007 cannot be told from A 7"),
        ("id,name\n7,Un, Élève", "row 2: it has 3 cells"),
    ],
)
def test_a_roster_that_cannot_be_trusted_is_refused(text, words, tmp_path):
    (tmp_path / "roster.csv").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=words):
        read_roster(tmp_path / "roster.csv")


CLASS = [*CLEAN, Student("002", "Élève Un Bis"), Student("x9", "學生"), Student("", "Léa"), Student("", "Lea")]
CLASS.append(Student("", "Søren Łuk"))


@pytest.mark.parametrize(
    ("path", "students", "sure"),
    [
        ("001007.ipynb", [0], True),
        ("a1_matmul - 1007 final (2).ipynb", [0], True),
        ("UN, ELEVE/a1.ipynb", [0], True),
        ("uneleve_LATE_555_666_with Soren Luk.ipynb", [0], True),
        ("Élève Un Bis_1007_assignsubmission_file_/a1.ipynb", [2], True),
        ("Assignment 2_p2_attempt_2030-01-02-10-00-00_mine.ipynb", [1], True),
        ("tuesday/pupil otwo.ipynb", [1], True),
        ("p2@example.edu/a1.ipynb", [1], True),
        ("2/a1.ipynb", [2], True),
        ("學生 a1.ipynb", [3], True),
        ("léa.ipynb", [4], True),
        ("Soren Luk.ipynb", [6], True),
        ("Other Soren Luk.ipynb", [6], False),
        ("lea a1.ipynb", [4, 5], False),
        ("Pupil O'Two_1007.ipynb", [0, 1], False),
        ("Stranger_5_assignsubmission_file_/1007.ipynb", [], False),
        ("a1 (2).ipynb", [], False),
        ("10070.ipynb", [], False),
    ],
)
def test_whose_a_file_is(path, students, sure):
    assert whose(path.split("/"), CLASS, "a1_matmul") == ([CLASS[n] for n in students], sure)
